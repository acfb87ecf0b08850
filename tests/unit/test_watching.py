"""What the login node makes of stale files, held jobs and runs that were handed back."""

import errno
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import FORMAT
from dist_runtime.record.status import Attempt, RunStatus
from dist_runtime.scheduler import backends, slurm
from dist_runtime.scheduler.interface import Queued
from dist_runtime.sweep import watch
from dist_runtime.sweep.holds import Releaser
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.system import disk
from support.jobs import FakeClock, FakeSite
from support.records import make_record


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Two runs, as array 7."""
    monkeypatch.setattr(backends, "make_scheduler", lambda is_local: FakeSite())
    return SweepState(make_record(tmp_path, 2, completed=0), is_local=False)


def note(sweep, state, job_id="7_0", **more):
    sweep.record.run(0).write_status(RunStatus(FORMAT, state, 0, "7_0", job_id, [], **more))


@pytest.mark.parametrize(
    ("has_caches", "ended_as", "ago_s", "state"),
    [
        (True, "FAILED", 5, "pending"),
        (True, "CANCELLED", 5, "pending"),
        (False, "COMPLETED", 5, "pending"),
        (False, "FAILED", 5, "failed"),
        (True, "COMPLETED", 70, "failed"),
    ],
)
def test_no_verdict_from_a_missing_file_while_a_cache_may_hide_it(
    sweep, monkeypatch, has_caches, ended_as, ago_s, state
):
    monkeypatch.setattr(disk, "may_show_stale_files", lambda _: has_caches)
    sweep.scheduler.queue = {"7_0": Queued(ended_as, is_over=True, ended=time.time() - ago_s)}
    assert sweep.look()[0].state == state
    note(sweep, "completed")
    assert sweep.look()[0].state == ("completed" if state == "pending" else state)


def test_every_read_of_the_record_outlasts_estale(sweep, monkeypatch):
    read, tried = Path.read_bytes, set()

    def stale_once(path):
        if path not in tried:
            tried.add(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(path)

    note(sweep, "completed")
    monkeypatch.setattr(Path, "read_bytes", stale_once)
    assert (sweep.look()[0].state, sweep.contents.problems, len(tried) > 3) == ("completed", {}, True)


def test_a_job_that_left_nothing_on_a_full_disk_names_it(sweep, monkeypatch):
    def full(_folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "probe", full)
    assert f"{sweep.record.sweep_dir} cannot be written (No space left on device)" in sweep.look()[0].reason


def test_accidental_holds_are_released_a_few_times_and_the_users_own_never(sweep):
    note(sweep, "pending", job_id="9_0")
    sweep.scheduler.queue = dict.fromkeys(["9_0", "7_1"], Queued("PENDING", "JobHeldUser"))
    releaser = Releaser(sweep)
    for _ in range(5):
        releaser.release(views := sweep.look())
    assert sweep.scheduler.released == ["9_0"] * 3
    assert display.remarks(views) == ["To start the jobs that are held: scontrol release 9_0"]


def test_a_job_that_has_run_and_no_longer_fits_is_replaced_and_one_that_never_fitted_is_not(sweep):
    attempt = Attempt(0, "7_0", ["node01"], 1, 2, "preemption")
    sweep.record.run(0).write_status(RunStatus(FORMAT, "pending", 0, "7_0", "7_0", [attempt]))
    sweep.scheduler.queue = dict.fromkeys(["7_0", "7_1"], Queued("PENDING", "BadConstraints"))
    Releaser(sweep).release(sweep.look())
    assert sweep.scheduler.cancelled == ["7_0"]
    assert [(view.is_unsubmitted, len(view.attempts)) for view in sweep.look()] == [(True, 1), (False, 0)]


def test_a_run_that_was_handed_back_is_not_submitted(sweep):
    note(sweep, "pending", handed_back_by=0)
    assert sweep.look()[0].is_unsubmitted


def test_slurm_is_asked_at_most_every_10_s(monkeypatch):
    monkeypatch.setattr(slurm, "time", clock := FakeClock())
    monkeypatch.setattr(slurm.commands, "run", lambda *_: asked.append(clock.now) or "")
    scheduler, asked = slurm.SlurmScheduler(), []
    while clock.now < 60:
        if scheduler.is_due():
            scheduler.look({})
        scheduler.pause()
    assert 3 < len(asked) <= 6


def test_a_refused_submission_ends_the_watch_only_once_no_job_is_left(monkeypatch, caplog):
    monkeypatch.setattr(watch, "time", clock := FakeClock())
    submitter = Mock(held_by="", feed=Mock(side_effect=UsageError("The partition is drained")))
    held_back, running = Mock(job_id=None), Mock(job_id="7_0", is_unsubmitted=False)
    pace = watch._Pace(submitter)
    for _ in range(3):
        pace.feed_if_room([running, held_back])
        clock.sleep(100)
    assert (submitter.feed.call_count, caplog.text.count("drained")) == (3, 1)
    with pytest.raises(UsageError, match="drained"):
        pace.feed_if_room([held_back])
