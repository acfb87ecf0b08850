"""Watching a sweep of any size, with a scheduler that answers what the test says."""

import io
import logging

import pytest
from rich.console import Console

from dist_runtime.record.folder import RunRecord
from dist_runtime.record.results import summarise
from dist_runtime.record.status import Attempt, RunStatus
from dist_runtime.scheduler import backends
from dist_runtime.scheduler.interface import Queued
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.events import EventLog
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.status.table import make_table
from dist_runtime.system import disk, files
from support.records import make_record


class Answers:
    def __init__(self, queue):
        self.queue, self.questions = queue, 0

    def look(self, jobs):
        self.questions += 1
        return self.queue


@pytest.fixture
def sweep_state(tmp_path, monkeypatch):
    scheduler = Answers({f"7_{index}": Queued("PENDING", "Priority") for index in range(201, 300)})
    monkeypatch.setattr(backends, "make_scheduler", lambda is_local: scheduler)
    return SweepState(make_record(tmp_path, runs=300, completed=200), is_local=False)


def test_one_question_for_all_runs_and_ended_ones_are_read_once(sweep_state, monkeypatch):
    views = sweep_state.look()
    assert display.counts(views) == "300 runs: 200 completed, 99 pending, 1 failed"
    assert (views[250].reason, sweep_state.scheduler.questions) == ("Priority", 1)
    monkeypatch.setattr(files, "read_bytes", None)
    assert sweep_state.look() == views


def test_the_table_has_counts_and_the_rows_that_matter(sweep_state):
    console = Console(file=io.StringIO(), width=200)
    console.print(make_table(sweep_state.look(), most_rows=5, width=console.width))
    lines = console.file.getvalue().splitlines()
    assert len(lines) == 8
    assert "job 7_200 is gone and left no result" in lines[-2]
    assert "(295 not shown)" in lines[-1]


def test_of_many_runs_only_trouble_is_news_and_only_once(sweep_state):
    sweep_state.scheduler.queue |= {
        "7_298": Queued("PENDING", "PartitionTimeLimit"),
        "7_299": Queued("PENDING", "PartitionTimeLimit"),
    }
    events = EventLog(tells_routine=True, tells_restarts=True)
    (error, _), (warning, text) = events.since_last(sweep_state.look())
    assert (error, warning) == (logging.ERROR, logging.WARNING)
    assert "Run #298 is pending for PartitionTimeLimit" in text
    assert not list(events.since_last(sweep_state.look()))


def test_a_stale_file_handle_ends_no_run(sweep_state, monkeypatch):
    def stale(_self):
        raise OSError(116, "Stale file handle")

    with monkeypatch.context() as patch:
        patch.setattr(RunRecord, "read_status", stale)
        assert sweep_state.look()[0].is_live
    assert sweep_state.look()[0].state == "completed"


def test_a_terminals_codes_are_shown_as_text():
    assert display.printable("a\x1b[2J\udce9\né") == "a\\x1b[2J\\udce9\né"


def test_results_as_json():
    import numpy as np
    import torch

    assert summarise({"a": torch.ones(2), "b": (np.float32(0.5), float("inf"))}) == {
        "a": [1, 1],
        "b": [0.5, "Infinity"],
    }
    assert summarise({np.int64(1): 2, (3, "a"): {np.float32(0.5): 4}}) == {"1": 2, "(3, 'a')": {"0.5": 4}}
    assert summarise({"acc": 0.9, "losses": [0.123456] * 600})["acc"] == 0.9
    (cyclic := {}).update(one=cyclic, other=cyclic, acc=0.9)
    assert summarise(cyclic)["acc"] == 0.9
    assert len(summarise(list(range(10**6)))) < 100
    assert len(summarise(torch.zeros(10**6))) <= 200


def test_an_old_answer_of_the_queue_does_not_hide_a_start(sweep_state):
    sweep_state.look()
    running = RunStatus(1, "running", 0, "7_250", "7_250", [Attempt(0, "7_250", ["node01"], 5)])
    sweep_state.record.run(250).write_status(running)
    assert sweep_state.look(asking=False)[250].state == "running"


def test_the_disk_is_probed_once_for_all_runs_whose_jobs_are_gone(sweep_state, monkeypatch):
    probed = []
    monkeypatch.setattr(disk, "probe", probed.append)
    sweep_state.scheduler.queue = {}
    assert display.counts(sweep_state.look()) == "300 runs: 200 completed, 100 failed"
    assert probed == [sweep_state.record.path]
