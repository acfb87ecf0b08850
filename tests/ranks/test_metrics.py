"""`log_metrics` without a supervisor, and what is read back."""

import functools
import math
import os

import numpy as np
import pytest
import torch

from dist_runtime import Checkpointer, load_results, log_metrics, should_stop
from dist_runtime.rank import metric_log, metric_writer
from dist_runtime.record import metrics
from support.ranks import run_ranks, values_of


def history(folder):
    return [
        {key: value for key, value in row.items() if key != "index"}
        for row in load_results(folder, history=True)
    ]


def test_rank_0s_numbers_of_every_kind_are_kept(tmp_path):
    def log():
        rank, running = int(os.environ["RANK"]), torch.tensor(1.5, requires_grad=True)
        log_metrics({"a": rank, "b": running, "c": np.float32(0.5), "d": True}, step=7)
        running.data += 1
        log_metrics({"a": math.nan, "b": -math.inf}, step=np.int64(8))
        log_metrics({"c": 2}, step=7.0)

    values_of(2, tmp_path, log)
    first, second = history(tmp_path)
    assert first == {"step": 7, "a": 0, "b": 1.5, "c": 2, "d": 1}
    assert (math.isnan(second["a"]), second["b"], load_results(tmp_path)[0]["c"]) == (True, -math.inf, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (({"a": "text"},), "'a' is a str"),
        (({"a": torch.ones(2)},), r"Tensor of shape \(2,\)"),
        (({"a": None},), "'a' is a NoneType"),
        (({1: 2},), "1 cannot name a metric"),
        (({"a\nb": 2},), "cannot name a metric"),
        (([1],), "takes a dict"),
        (({"a": 1}, 0.5), "whole number"),
    ],
)
def test_what_is_no_metric_is_refused_at_the_call(tmp_path, arguments, words):
    (ending,) = run_ranks(1, tmp_path, lambda: log_metrics(*arguments))
    with pytest.raises(TypeError, match=words):
        raise ending.error


def test_after_a_restart_each_step_has_the_values_that_were_kept(tmp_path):
    def train(attempt, dies_at):
        checkpoints = Checkpointer({}, every_steps=4, background=False)
        log_metrics({"before": attempt}, step=0)
        for step in checkpoints.steps(10):
            log_metrics({"loss": attempt} | ({"rare": 1} if (attempt, step) == (0, 5) else {}))
            if step == dies_at:
                metric_log.flush()
                os._exit(1)
            checkpoints.step()
            log_metrics({"after": attempt}, step=step)

    run_ranks(1, tmp_path, lambda: train(0, dies_at=6))
    with metrics.history_file(tmp_path).open("ab") as file:
        file.write(b'\n{"step": 7, "values": {"lo')
    values_of(1, tmp_path, lambda: train(1, dies_at=None))
    kept = [{"step": step, "loss": int(step >= 4), "after": int(step >= 4)} for step in range(10)]
    assert history(tmp_path) == [kept[0] | {"before": 1}, *kept[1:]]


@pytest.mark.parametrize(
    ("attempts", "losses"),
    [
        ([[None] * 5, [None] * 2], [1, 1]),
        ([range(5), range(2)], [1, 1]),
        ([range(5), [0], range(3, 4)], [1, 0, 0, 2]),  # from a checkpoint of the app's own
    ],
)
def test_an_attempt_that_ends_sooner_has_no_tail_from_an_earlier_one(tmp_path, attempts, losses):
    def log(attempt, steps):
        for step in steps:
            log_metrics({"loss": attempt}, step)

    for attempt, steps in enumerate(attempts):
        values_of(1, tmp_path, functools.partial(log, attempt, steps))
    assert history(tmp_path) == [{"step": step, "loss": loss} for step, loss in enumerate(losses)]


def test_what_a_checkpoint_holds_is_on_disk_with_it(tmp_path):
    def train():
        metric_writer._APPEND_EVERY_S = 1000
        checkpoints = Checkpointer({}, every_steps=2, background=False)
        for step in checkpoints.steps(10):
            log_metrics({"loss": step})
            if step == 2:
                os._exit(1)
            checkpoints.step()

    run_ranks(1, tmp_path, train)
    assert [row["step"] for row in history(tmp_path)] == [0, 1]


def test_past_the_limits_it_thins_out_or_drops_and_says_so(tmp_path):
    def flood():
        metric_writer.MAX_BURST = 100
        for step in range(20_000):
            log_metrics({"often": step} if step % 5_000 else {"seldom": step}, step)
        log_metrics({f"name {number}": 0 for number in range(2_000)}, 20_000)

    (ending,) = run_ranks(1, tmp_path, flood)
    rows = history(tmp_path)
    assert (len(rows) < 5_000, rows[-2]["often"], len(rows[-1])) == (True, 19_999, 999)
    assert [row["seldom"] for row in rows if "seldom" in row][-1] == 15_000
    assert [any(words in line for line in ending.log) for words in ("thinned out", "drops any further")] == [
        True
    ] * 2


def test_a_disk_that_refuses_holds_up_no_call_and_loses_none(tmp_path):
    def log():
        (tmp_path / "logs").touch()
        log_metrics({"a": 1})
        metric_log.flush()
        (tmp_path / "logs").unlink()
        log_metrics({"a": 2})

    values_of(1, tmp_path, log)
    assert history(tmp_path) == [{"step": 0, "a": 1}, {"step": 1, "a": 2}]


@pytest.mark.parametrize("baseline", [{}, {"step": 0}], ids=["counted", "at step 0"])
@pytest.mark.parametrize("is_first", [True, False], ids=["before the Checkpointer", "before the loop"])
@pytest.mark.parametrize("dies_at", [[6], [9], [12], [12, 12]], ids=str)
def test_a_restart_does_not_make_the_untrained_models_score_the_latest(tmp_path, baseline, is_first, dies_at):
    def train(last_step):
        def die_at(step):
            if step == last_step:
                metric_log.flush()
                os._exit(1)

        if is_first:
            log_metrics({"val": 99}, **baseline)
        checkpoints = Checkpointer({}, every_steps=4, background=False)
        if not is_first:
            log_metrics({"val": 99}, **baseline)
        for step in checkpoints.steps(12):
            if step in (3, 7):
                log_metrics({"val": step})
            die_at(step)
        die_at(12)

    for last_step in [*dies_at, None]:
        run_ranks(1, tmp_path, lambda: (train(last_step), metric_log.flush()))  # noqa: B023
    assert [(row["step"], row["val"]) for row in history(tmp_path)] == [(0, 99), (3, 3), (7, 7)]
    assert load_results(tmp_path)[0]["val"] == 7


def test_what_an_attempt_with_no_step_left_logs_after_its_loop_is_the_latest(tmp_path):
    def attempt(first, last_words):
        for step in range(first, 10):
            log_metrics({"val": step})
            should_stop(step + 1)
        log_metrics(last_words)
        metric_log.flush()

    values_of(1, tmp_path, lambda: attempt(0, {}))
    values_of(1, tmp_path, lambda: attempt(10, {"val": 100}))
    assert load_results(tmp_path)[0]["val"] == 100
