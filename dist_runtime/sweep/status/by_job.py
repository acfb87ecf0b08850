"""What follows for a run from the state of its job, where its own record does not tell."""

import re
from dataclasses import replace

from dist_runtime.record.status import CANCELLED
from dist_runtime.scheduler.interface import Queued
from dist_runtime.scheduler.logs import last_words_of
from dist_runtime.sweep.status.run_state import NOT_SUBMITTED, RunState

_HELD_BY_SLURM = re.compile("failed.requeued.held|JobHoldMaxRequeue")


def with_its_job(view: RunState) -> RunState:
    """Give a queue's run the job by which to judge it: its own, another that may take it, or the last."""
    queue = None if view.is_unread else view.queue
    if (
        queue is not None
        and queue.why_halted
        and view.is_live
        and not (view.last and view.job_id in queue.alive)
    ):
        return replace(view, state="cancelled", reason=queue.why_halted)
    if queue is None or not view.is_live or view.job_id is None:
        return view
    if view.job_id in queue.alive:
        batch, submission = queue.jobs[view.job_id]
        return replace(view, batch=batch, submission=submission)
    if view.is_cancel_asked:
        return replace(view, state="cancelled", reason=CANCELLED)
    if not queue.alive and (queue.is_being_submitted or queue.is_handed_back):
        on_its_way = view.batch if queue.is_being_submitted else None
        return replace(
            view, state="pending", reason=NOT_SUBMITTED, batch=on_its_way, submission=None, job_id=None
        )
    job_id = next(iter(queue.alive), queue.last_to_end)
    if job_id is None:
        return view
    batch, submission = queue.jobs[job_id]
    return replace(view, state="pending", batch=batch, submission=submission, job_id=job_id)


def waiting(view: RunState, queued: Queued) -> RunState:
    """Give a run the reason for which its job is pending, if it is."""
    if view.is_damaged or queued.state != "PENDING" or not queued.reason:
        return view
    is_successor = view.submission and str(view.job_id).partition("_")[0] != view.submission.id
    if _HELD_BY_SLURM.search(queued.reason) or (is_successor and queued.reason == "JobHeldUser"):
        reason = f"{queued.reason}; to start it: scontrol release {view.job_id}"
        return replace(view, state="pending", reason=reason, is_held=True)
    # SLURM 22.05 can say so of a requeued job whose request an identical new job is granted.
    if queued.reason == "BadConstraints" and view.last and view.last.job_id == view.job_id:
        reason = f"{queued.reason}; `dist-sweep wait` replaces the job"
        return replace(view, state="pending", reason=reason, is_stuck=True)
    return replace(view, state="pending", reason=queued.reason)


def abandoned(view: RunState, queued: Queued | None, is_cancelled: bool) -> RunState:
    """End a run whose job is over and has left no result."""
    if view.is_damaged:
        return replace(view, state="failed")
    if is_cancelled or (queued is not None and queued.state == "CANCELLED"):
        return replace(view, state="cancelled", reason=f"job {view.job_id} was cancelled")
    if queued is None:
        how = "is gone"
    else:  # a state of SLURM's, or the words for a local supervisor's exit
        how = f"ended as {queued.state}" if queued.state.isupper() else queued.state
    last_words = last_words_of(view.batch, str(view.job_id))
    before = f" (before that, {view.reason})" if view.reason else ""
    more = f" Its logs end with:\n{last_words}" if last_words else ""
    if not last_words and not view.attempts and "FAILED" in how:
        more = " It wrote no log. Is the sweep folder on a file system that the nodes share?"
    return replace(view, state="failed", reason=f"job {view.job_id} {how} and left no result{before}.{more}")
