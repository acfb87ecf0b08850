"""What ended an attempt, and what follows for its run and its job, as pure functions.

So that nothing loops for ever, restarts have a budget. It is renewed by progress: a saved step higher
than any before.
"""

import signal
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from dist_runtime.node.leader import crowding
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.record.exceptions import RemoteException
from dist_runtime.record.plan import Policy
from dist_runtime.record.status import CANCELLED, Attempt, EndedBy, Failure, State
from dist_runtime.scheduler.interface import JobView

Step = Literal["stay", "retire slot", "requeue", "cancel", "end"]

MAX_BLIND_TIMEOUTS = 10
DEFAULT_MAX_RESTARTS = 3
CRASHES_OF_A_BAD_NODE = 3

_NO_CHECKPOINTER = "it had made no Checkpointer, so only hydra.launcher.max_restarts would have it restarted"
_MISHAPS: dict[EndedBy | None, str] = {
    "crash": "it crashed",
    "hang": "it hung",
    "node_failure": "it lost a node",
}


@dataclass(frozen=True)
class Verdict:
    """A run's next state, and the reason for it."""

    state: State  # "pending" to go on
    reason: str = ""


def is_job_cancelled(state: AttemptState, view: JobView, *, is_foreground: bool) -> bool:
    """Whether the user cancelled the job: scancel, Ctrl-C or, under dist_local, SIGTERM to the supervisor."""
    terminated = state.signals.get(signal.SIGTERM)
    is_killed = is_foreground and terminated is not None and terminated.rank is None
    return view.cause == "cancelled" or signal.SIGINT in state.signals or is_killed


def what_ended(state: AttemptState, view: JobView, *, is_foreground: bool) -> tuple[EndedBy, Failure | None]:
    """How the attempt ended, and the failure to put on record. SLURM's word comes before the ranks'."""
    if state.is_complete or state.stopped_early_at is not None:
        return "completed", None
    if state.is_cancelled or is_job_cancelled(state, view, is_foreground=is_foreground):
        return "cancelled", None
    ended_by = _ended_from_outside(state, view)
    if ended_by is None:
        return _ended_from_inside(state)
    return ended_by, state.cause if ended_by == "node_failure" else _ranks_own_failure(state)


def _ended_from_outside(state: AttemptState, view: JobView) -> EndedBy | None:
    if view.cause is not None:
        return view.cause
    if state.cause is not None and state.cause.kind == "lost":
        return "node_failure"
    if view.phase == "requeued" or (view.phase == "unknown" and signal.SIGTERM in state.signals):
        return "preemption"
    return None


def _ended_from_inside(state: AttemptState) -> tuple[EndedBy, Failure | None]:
    if own := _ranks_own_failure(state):
        return "hang" if own.kind == "hang" else "crash", own
    if terminated := state.signals.get(signal.SIGTERM):
        # Whoever sent it wants the node back. Only an app that answered can lose nothing by going on.
        return ("preemption", None) if state.stopped else ("crash", terminated)
    if state.cause is not None and state.finished:
        # A secondary failure with no cause but a rank that returned early is the app's own bug.
        return "crash", replace(state.cause, kind="exception")
    if signal.SIGUSR2 in state.signals:
        return "timeout", None
    if state.is_rehearsal and state.cause is None:
        return "preemption", None
    return "crash", state.cause


def _ranks_own_failure(state: AttemptState) -> Failure | None:
    cause = state.cause
    return cause if cause is not None and cause.kind not in ("echo", "lost") else None


def what_follows_for_job(
    state: AttemptState, ended: Attempt, *, is_cancelled: bool, run_goes_on: bool, has_runs: bool
) -> Step:
    """Whether the job's next attempt, of this run or the next, may start in the same allocation."""
    if is_cancelled:
        return "cancel"
    if ended.slots.count > 1 and state.has_supervisors and not state.has_notice:
        # Whatever else has ended it is no concern of the other slots.
        is_broken = state.lost or (ended.failure and ended.failure.kind == "gpus")
        return "retire slot" if is_broken else "stay"
    if not has_runs:
        return "end"
    if state.lost or state.has_notice or not state.has_supervisors:
        return "requeue"
    restarts_in_place = ended.ended_by in ("crash", "hang") or state.is_rehearsal
    return "requeue" if run_goes_on and not restarts_in_place else "stay"


def what_follows_for_run(attempts: list[Attempt], policy: Policy) -> Verdict:
    """Whether the run goes on after the last of these attempts, and why."""
    match attempts[-1].ended_by:
        case "completed":
            return Verdict("completed")
        case "cancelled":
            return Verdict("cancelled", CANCELLED)
        case "preemption":
            return Verdict("pending", "it was preempted or requeued")
        case "timeout":
            return _after_timeout(attempts, policy.max_num_timeout)
        case _:
            return _after_mishap(attempts, policy.max_restarts)


def bad_nodes(attempts: list[Attempt]) -> list[str]:
    """The nodes that the run should keep off, the latest to fail first."""
    crashes: Counter[str] = Counter()
    bad: list[str] = []
    for attempt, gained in zip(attempts, _progress(attempts), strict=True):
        bad += attempt.lost_hosts
        # A move costs minutes in the queue. With progress, only the GPU's own errors speak against a node.
        # So too after a preemption or a time limit, at which SLURM kills ranks.
        is_excused = gained or attempt.ended_by not in _MISHAPS
        telling = ("gpus", "cuda") if is_excused else ("gpus", "cuda", "kill", "fault", "hang")
        if (failure := attempt.failure) and failure.kind in telling:
            crashes[failure.host] += 1
            if failure.kind == "gpus" or crashes[failure.host] >= CRASHES_OF_A_BAD_NODE:
                bad.append(failure.host)
    return list(dict.fromkeys(reversed(bad)))


def doubts_gpus(attempts: list[Attempt]) -> bool:
    """Whether the last attempt ended in a way that is worth another look at the GPUs."""
    failure = attempts[-1].failure if attempts else None
    return failure is not None and failure.kind in ("gpus", "cuda", "fault", "hang", "rendezvous", "echo")


def has_lacked_memory(attempts: list[Attempt]) -> bool:
    """Whether the run has been killed for memory, and so can spare none for snapshots."""
    return any(attempt.failure and attempt.failure.kind == "memory" for attempt in attempts)


def _after_timeout(attempts: list[Attempt], budget: int | None) -> Verdict:
    timeouts = [attempt for attempt in attempts if attempt.ended_by == "timeout" and not attempt.started_late]
    reached = "it reached its time limit"
    if attempts[-1].started_late:
        return Verdict("pending", reached)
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
    elif not any(map(_progress(attempts).__getitem__, _in_last_job(attempts))):
        return Verdict("failed", f"{reached} {_why_no_progress(attempts[-1])}")
    return Verdict("pending", reached)


def _why_no_progress(attempt: Attempt) -> str:
    if attempt.can_resume or attempt.steps:
        return (
            "without saving a new step, so another attempt would only repeat this one. Raise "
            "hydra.launcher.timeout_min, or signal_delay_s if the save had no time to finish"
        )
    return (
        "and has reported no checkpoint, so another attempt might only repeat this one. If the app keeps "
        "its own checkpoints, call dist_runtime.should_stop(step) in each step, or set "
        "hydra.launcher.max_num_timeout. If not, use dist_runtime.Checkpointer, or raise "
        "hydra.launcher.timeout_min"
    )


def _after_mishap(attempts: list[Attempt], max_restarts: int | None) -> Verdict:
    last, what = attempts[-1], _MISHAPS[attempts[-1].ended_by]
    if shared := crowding.ran_short_of(last):
        return _after_shortage(shared, had_room=crowding.needs_to_itself(attempts[:-1]) in (shared, "job"))
    if last.ended_by != "node_failure" and not last.disk_trouble:
        if why := _why_no_restart(attempts, is_asked_for=max_restarts is not None):
            return Verdict("failed", why)
        is_repeated = len(attempts) > 1 and _is_the_same(last.failure, attempts[-2].failure)
        if is_repeated and not _may_be_the_snapshot(attempts):
            return Verdict("failed", f"{what} twice in the same way")
    budget = DEFAULT_MAX_RESTARTS if max_restarts is None else max_restarts
    # An attempt that made progress earns its own restart, but that is the first of the new budget.
    since = max((number for number, gained in enumerate(_progress(attempts)) if gained), default=0)
    if (count := sum(attempt.ended_by in _MISHAPS for attempt in attempts[since:])) > budget:
        if count > 1:
            what += f", and hydra.launcher.max_restarts={budget} is used up without a new saved step"
        return Verdict("failed", what)
    return Verdict("pending", what)


def _after_shortage(shared: crowding.Shared, had_room: bool) -> Verdict:
    memory = "its GPU" if shared == "gpu" else "the job"
    if had_room:
        return Verdict("failed", f"it ran out of memory with {memory} to itself too")
    return Verdict(
        "pending",
        f"it ran out of memory beside other runs, and gets one more try with {memory} to itself. To spare "
        f"it that, {crowding.CURES[shared]}",
    )


def _why_no_restart(attempts: list[Attempt], is_asked_for: bool) -> str:
    """Empty if the last attempt's failure could be a one-off, which a restart gets past."""
    failure = attempts[-1].failure
    if failure is None:
        return (
            "its ranks stopped as if for a signal, but none was sent. Does the app raise Interrupted itself?"
        )
    if failure.kind == "setup":
        return "another attempt would fail in the same way"
    if failure.kind != "exception":
        return ""
    if not any(attempt.can_resume for attempt in attempts):
        return "" if is_asked_for else _NO_CHECKPOINTER
    has_stepped = failure.step is not None or any(attempt.steps for attempt in attempts)
    return "" if has_stepped else "it failed before its first step"


def _may_be_the_snapshot(attempts: list[Attempt]) -> bool:
    """Whether the last attempt failed at once from a step that the disk lacks, and so from a snapshot."""
    before, last = attempts[-2:]
    if last.steps or not (last.can_resume and last.failure and before.steps):
        return False
    on_disk = max((before.steps.first or 1) - 1, *(attempt.saved_step or 0 for attempt in attempts))
    return (last.failure.step or 0) > on_disk


def _is_the_same(one: Failure | None, other: Failure | None) -> bool:
    if one is None or other is None or one.kind not in ("exception", "fault", "hang"):
        return False
    if (one.kind, one.step) != (other.kind, other.step):
        return False
    if one.exception and other.exception:
        # A message may hold a time or an address, so it counts only where no step tells the two apart.
        is_same_place = _origins(one.exception) == _origins(other.exception)
        return is_same_place and (one.step is not None or one.what == other.what)
    return one.what == other.what


def _origins(error: RemoteException) -> list[object]:
    """The class and the frames of an exception, and of those that it was raised from."""
    return [error.name, error.frames, *(_origins(error.cause) if error.cause else [])]


def _progress(attempts: list[Attempt]) -> list[bool]:
    """For each attempt, whether it saved a step higher than any before."""
    best, gains = 0, []
    for attempt, following in zip(attempts, [*attempts[1:], None], strict=True):
        # Where the next one began shows the saves that we were not told of.
        began = following.steps.first if following and following.steps else None
        saved = max(attempt.saved_step or 0, (began or 1) - 1)
        gains.append(saved > best)
        best = max(best, saved)
    return gains


def _in_last_job(attempts: list[Attempt]) -> range:
    """The numbers of the last attempt and of those that it restarted in place."""
    first = len(attempts) - 1
    while first and _was_restarted_in_place(attempts[first - 1], attempts[first]):
        first -= 1
    return range(first, len(attempts))


def _was_restarted_in_place(attempt: Attempt, following: Attempt) -> bool:
    is_same_life = bool(attempt.life) and attempt.life == following.life  # a slot after a SIGTERM to a rank
    return attempt.ended_by in ("crash", "hang") or (attempt.ended_by == "preemption" and is_same_life)
