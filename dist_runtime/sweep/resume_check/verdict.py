"""Which runs the check makes, and what it concludes from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dist_runtime.sweep.resume_check import comparison
from dist_runtime.sweep.resume_check.comparison import Difference, Trace

_SAME_VALUE = "It also returns the same value."
_ONLY_THE_STATE = (
    "No return value could be compared, so what is outside the state and does not act on it, such as an "
    "average of the weights, was not checked."
)


@dataclass(frozen=True)
class Outcome:
    """How one of the check's runs went."""

    traces: Sequence[Trace]  # by rank
    result: object = None  # the return value as JSON, if the app got to its end
    failure: str = ""


@dataclass(frozen=True)
class Verdict:
    """Whether the app resumes exactly, and the report for the user."""

    is_exact: bool
    text: str


def judge(run: Callable[[list[int]], Outcome]) -> Verdict:
    """Find out whether an app resumes exactly. `run` runs it afresh, with restarts after given steps."""
    unbroken = run([])
    if unbroken.failure:
        return Verdict(False, f"The app fails even without a restart: {unbroken.failure}")
    trace = unbroken.traces[0]
    restarts = comparison.choose_restarts(trace)
    if not restarts:
        return Verdict(
            False,
            "Nothing can be checked, since the app took fewer than 2 steps with a Checkpointer or a "
            "ResumeCallback. Those tell the check what the state is.",
        )
    restarted = run(restarts)
    if not (restarted.failure and restarts[-1] == max(trace) and restarts[-1] in restarted.traces[0]):
        return _conclude(run, unbroken, restarted, restarts)
    # Only a crash after the loop leads there, and the run then fails loudly. It changes no result.
    found = _conclude(run, unbroken, run(restarts[:-1]), restarts[:-1])
    remark = (
        "If it crashes after its loop, though, it cannot go on, since a finished loop yields nothing. Keep "
        f"what that code needs in a dict in the state. The error was: {restarted.failure}"
    )
    return Verdict(found.is_exact, f"{found.text}\n{remark}" if found.is_exact else found.text)


def _conclude(
    run: Callable[[list[int]], Outcome], unbroken: Outcome, restarted: Outcome, restarts: list[int]
) -> Verdict:
    trace = unbroken.traces[0]
    ends = comparison.epoch_ends(trace)
    difference = _compare(unbroken, restarted)
    if restarted.failure and difference is None:
        return Verdict(False, f"The app does not resume: it fails after a restart. {restarted.failure}")
    if difference is None and unbroken.result == restarted.result:
        return Verdict(
            True,
            f"{_exact(trace, restarts, ends)} {_ONLY_THE_STATE if unbroken.result is None else _SAME_VALUE}",
        )
    again = run([])
    if again.failure:
        return Verdict(False, f"The app fails now and then even without a restart: {again.failure}")
    if unsteady := _compare(unbroken, again):
        return Verdict(False, _not_deterministic(unsteady))
    if difference is not None:
        return Verdict(False, _inexact(difference, restarts, trace))
    if unbroken.result != again.result:
        remark = "Its return value was not compared, since that differs even between two unbroken runs."
        return Verdict(True, f"{_exact(trace, restarts, ends)} {remark}")
    return Verdict(
        False,
        f"The app does not resume exactly. Its state is the same at every step, but it returns "
        f"{restarted.result!r} after restarts, and {unbroken.result!r} without. The value depends on a "
        "variable that is not in the Checkpointer's state, such as a running sum. Keep that in a dict there.",
    )


def _compare(one: Outcome, other: Outcome) -> Difference | None:
    found = []
    for rank, (ours, theirs) in enumerate(zip(one.traces, other.traces, strict=True)):
        reached = {number: step for number, step in ours.items() if not other.failure or number in theirs}
        found.append(comparison.first_difference(reached, theirs, rank))
    return min(filter(None, found), default=None)


def _exact(trace: Trace, restarts: list[int], ends: list[int]) -> str:
    steps = [step for step in trace.values() if not step.is_past_the_end]
    has_ended = comparison.has_ended(trace)
    text = (
        f"The app resumes exactly: with restarts after step{'s' * (len(restarts) > 1)} "
        f"{', '.join(map(str, restarts))}, its state is that of an unbroken run at each of "
        f"{'its' if has_ended else 'the first'} {len(steps)} steps."
    )
    if not (ends or has_ended) and steps[0].epoch is not None:
        text += " No epoch ends within those, so raise check_resume to try that too."
    return text


def _not_deterministic(difference: Difference) -> str:
    return (
        f"The app is not deterministic, so its resuming cannot be judged. Two unbroken runs part at "
        f"{_where(difference)}. Seed torch, NumPy and Python at the start, and keep times out of the state. "
        "On GPUs, also call torch.use_deterministic_algorithms(True)."
    )


def _inexact(difference: Difference, restarts: list[int], trace: Trace) -> str:
    restart = comparison.last_restart(difference, restarts)
    causes = "".join(f"\n  - {cause}" for cause in comparison.likely_causes(difference, restarts, trace))
    after = "" if restart is None else f" The last restart before that was after step {restart}."
    return (
        "The app does not resume exactly. An unbroken run and a restarted one part at "
        f"{_where(difference)}.{after} Likely causes:{causes}"
    )


def _where(difference: Difference) -> str:
    return f"step {difference.step}, on rank {difference.rank}: {difference.what}"
