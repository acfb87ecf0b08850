"""What `check_resume` concludes from its runs' traces."""

import pytest

from dist_runtime.record import trace
from dist_runtime.record.trace import Step
from dist_runtime.sweep.resume_check.comparison import choose_restarts
from dist_runtime.sweep.resume_check.verdict import Outcome, judge


def steps(count=20, per_epoch=None, wrong_from=None):
    return {
        number: Step(
            number,
            {
                "model.weight": -number if wrong_from and number >= wrong_from else number,
                "stats.count": number,
            },
            epoch=per_epoch and (number - 1) // per_epoch,
        )
        for number in range(1, count + 1)
    }


def verdict_of(*outcomes):
    remaining = list(outcomes)
    verdict = judge(lambda _: remaining.pop(0))
    assert remaining == []
    return verdict


@pytest.mark.parametrize(
    ("count", "per_epoch", "restarts"),
    [(20, 6, [1, 3, 6, 16, 17, 20]), (20, None, [1, 10, 16, 17, 20]), (2, None, [1, 2]), (1, None, [])],
)
def test_restarts_come_early_late_and_at_an_epochs_end(count, per_epoch, restarts):
    assert choose_restarts(steps(count, per_epoch)) == restarts


def test_equal_runs_are_exact_and_a_missing_epochs_end_is_named():
    longer = Outcome([steps(per_epoch=50) | {21: Step(21, is_past_the_end=True)}])
    verdict = verdict_of(longer, longer)
    assert verdict.is_exact
    assert "the first 20 steps. No epoch ends within those" in verdict.text


def test_the_first_difference_of_any_rank_is_named_with_its_likeliest_cause():
    unbroken = Outcome([steps(per_epoch=6)] * 2)
    restarted = Outcome([steps(per_epoch=6, wrong_from=9), steps(per_epoch=6, wrong_from=7)])
    verdict = verdict_of(unbroken, restarted, unbroken)
    assert not verdict.is_exact
    assert (
        "step 7, on rank 1: model.weight differs. The last restart before that was after step 6"
        in verdict.text
    )
    assert "Likely causes:\n  - code before or after an epoch's inner loop" in verdict.text


UNBROKEN = Outcome([steps()], result=1)


@pytest.mark.parametrize(
    ("outcomes", "is_exact", "words"),
    [
        ([Outcome([{}], failure="KeyError")], False, "fails even without a restart: KeyError"),
        ([Outcome([{}])], False, "Nothing can be checked"),
        ([UNBROKEN, Outcome([steps(1)], failure="KeyError")], False, "fails after a restart. KeyError"),
        ([UNBROKEN, Outcome([steps()], failure="E"), UNBROKEN], True, "If it crashes after its loop"),
        ([UNBROKEN, Outcome([steps()], failure="E"), Outcome([steps()], 2), UNBROKEN], False, "returns 2"),
        ([UNBROKEN, Outcome([steps(25)]), UNBROKEN], False, "step 21, on rank 0: only the second run"),
        ([UNBROKEN, *[Outcome([steps(wrong_from=2)])] * 2], False, "not deterministic"),
        ([UNBROKEN, Outcome([steps()], 2), UNBROKEN], False, "returns 2 after restarts, and 1 without"),
        ([UNBROKEN, Outcome([steps()], 2), Outcome([steps()], 3)], True, "return value was not compared"),
        ([UNBROKEN, Outcome([steps()], 2), Outcome([{}], failure="E")], False, "fails now and then"),
    ],
)
def test_verdicts(outcomes, is_exact, words):
    verdict = verdict_of(*outcomes)
    assert (verdict.is_exact, words in verdict.text) == (is_exact, True), verdict.text


def test_a_trace_outlasts_a_torn_line_and_keeps_the_later_of_two(tmp_path):
    path = tmp_path / "trace"
    trace.append(path, Step(1, {"a": 1}))
    path.write_bytes(path.read_bytes() + b'\n{"number": 2, "sta')
    trace.append(path, Step(1, {"a": 2}))
    assert trace.read(path) == {1: Step(1, {"a": 2})}
