from collections import Counter

import pytest

from dist_runtime.cli.timeline import goodput, spans
from dist_runtime.record.status import Attempt, Steps


def totals(found):
    seconds = Counter()
    for span in found:
        seconds[span.phase] += span.seconds
    return pytest.approx(dict(seconds))


def test_a_crash_a_preemption_and_the_end():
    """A step takes 1 s."""
    attempts = [
        Attempt(0, "1", ["a", "b"], 100, 125, "crash", steps=Steps(1, 15, 106, 122, 2, 0), saved_step=10),
        Attempt(
            0, "1", ["a", "b"], 125, 140, "preemption", steps=Steps(11, 20, 127, 136, 0, 3), saved_step=20
        ),
        Attempt(0, "1", ["a", "c"], 200, 215, "completed", steps=Steps(21, 30, 206, 215, 0, 0)),
    ]
    found = spans(attempts, {0: 90}, is_live=False, now=1000)
    assert totals(found) == {
        "queued": 70,
        "starting": 11,
        "training": 30,
        "saving": 5,
        "redone": 5,
        "ending": 4,
    }
    assert goodput(found) == pytest.approx(30 / 55)


def test_an_app_that_tells_no_steps_keeps_only_the_attempt_that_completed():
    attempts = [Attempt(0, "1", ["a"], 0, 10, "preemption"), Attempt(0, "1", ["a"], 20, 50, "completed")]
    assert totals(spans(attempts, {0: 0}, is_live=False, now=99)) == {
        "redone": 10,
        "queued": 10,
        "training": 30,
    }


def test_a_run_that_has_not_started_has_no_goodput():
    assert goodput(spans([], {0: 0}, is_live=True, now=5)) is None
