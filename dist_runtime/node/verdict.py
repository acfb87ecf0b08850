"""What ended an attempt and what follows it, as pure functions.

Nothing loops for ever. Going on is earned by progress: a saved step higher than any before.
"""

import signal
from dataclasses import dataclass

from dist_runtime.node.tally import Tally
from dist_runtime.record.status import Attempt, EndedBy, Failure, State
from dist_runtime.scheduler.interface import JobView

MAX_BLIND_TIMEOUTS = 10
MAX_FRUITLESS_NODE_FAILURES = 3


@dataclass(frozen=True)
class Verdict:
    state: State  # "pending" to go on
    reason: str = ""


def what_ended(tally: Tally, view: JobView, *, is_attended: bool) -> tuple[EndedBy, Failure | None]:
    failure = tally.cause
    is_echo = failure is None or failure.is_fallout
    terminated = tally.signals.get(signal.SIGTERM)
    if tally.is_complete:
        return "completed", None
    # Ctrl-C, or a SIGTERM that did not go to just one rank.
    if signal.SIGINT in tally.signals or (is_attended and terminated and terminated.rank is None):
        return "cancelled", None
    if view.cause is not None:
        return view.cause, None if is_echo else failure
    if tally.lost:
        return "node_failure", tally.lost[0]
    if view.phase == "requeued" or (terminated and view.phase == "unknown"):
        return "preemption", None
    if not is_echo:
        return "crash", failure
    if terminated:
        # Whoever sent it wants the node back. Only an app that answered can lose nothing by going on.
        return ("preemption", None) if tally.stopped else ("crash", terminated)
    if signal.SIGUSR2 in tally.signals and failure is None:
        return "timeout", None
    return "crash", failure


def what_follows(attempts: list[Attempt], max_num_timeout: int | None) -> Verdict:
    match attempts[-1].ended_by:
        case "completed":
            return Verdict("completed")
        case "cancelled":
            return Verdict("cancelled", "it was cancelled")
        case "preemption":
            return Verdict("pending", "it was preempted or requeued")
        case "timeout":
            return _after_timeout(attempts, max_num_timeout)
        case "node_failure":
            return _after_node_failure(attempts)
        case _:
            return Verdict("failed")


def _after_timeout(attempts: list[Attempt], budget: int | None) -> Verdict:
    timeouts = [attempt for attempt in attempts if attempt.ended_by == "timeout"]
    reached = "it reached its time limit"
    if budget is not None:
        if len(timeouts) > budget:
            return Verdict("failed", f"{reached}, and hydra.launcher.max_num_timeout={budget} is used up")
    elif attempts[-1].saved_blind:
        if sum(attempt.saved_blind for attempt in timeouts) > MAX_BLIND_TIMEOUTS:
            return Verdict(
                "failed",
                f"{reached} {len(timeouts)} times with no proof of progress. Call should_stop(step) with "
                "the step, or set hydra.launcher.max_num_timeout",
            )
    elif _since_progress(attempts):
        return Verdict(
            "failed",
            f"{reached} without saving a new step, so another attempt would only repeat this one. Raise "
            "hydra.launcher.timeout_min, make the app resumable with dist_runtime.Checkpointer, or set "
            "hydra.launcher.max_num_timeout if it resumes by itself",
        )
    return Verdict("pending", reached)


def _after_node_failure(attempts: list[Attempt]) -> Verdict:
    fruitless = sum(attempt.ended_by == "node_failure" for attempt in _since_progress(attempts))
    if fruitless > MAX_FRUITLESS_NODE_FAILURES:
        return Verdict("failed", f"it lost a node {fruitless} times without saving a new step")
    return Verdict("pending", "it lost a node")


def _since_progress(attempts: list[Attempt]) -> list[Attempt]:
    """The attempts after the last one that saved a step higher than any before."""
    best, after = 0, 0
    for number, attempt in enumerate(attempts, start=1):
        if attempt.saved_step is not None and attempt.saved_step > best:
            best, after = attempt.saved_step, number
    return attempts[after:]
