"""A run's status file, as its attempts open and close, and the requeue that follows a closing."""

import contextlib
import logging
import os
import time

from msgspec.structs import replace

from dist_runtime.node import verdict
from dist_runtime.node.post import Post
from dist_runtime.node.tally import Tally
from dist_runtime.record import folder
from dist_runtime.record.status import Attempt, Failure, RunStatus
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import Cancelled, JobView

log = logging.getLogger(__name__)


def exit_status(status: RunStatus) -> int:
    return {"completed": 0, "failed": 1}.get(status.state, os.EX_TEMPFAIL)


def open_attempt(post: Post) -> RunStatus:
    task = post.job.task
    status = post.record.read_status() or RunStatus("pending", task.job_id, task.job_id, attempts=[])
    # An attempt that nobody closed went down with all of its nodes.
    earlier = [seen if seen.ended_by else replace(seen, ended_by="node_failure") for seen in status.attempts]
    attempt = Attempt(job_id=task.job_id, hosts=task.node_names, started=time.time())
    return _write(post, replace(status, state="running", reason="", attempts=[*earlier, attempt]))


def note_progress(post: Post, status: RunStatus, step: int | None) -> RunStatus:
    status = _amend(status, saved_step=step)
    with contextlib.suppress(OSError):  # a full disk is for the app's own save to report
        _write(post, status)
    return status


def close_attempt(post: Post, status: RunStatus, tally: Tally) -> int | None:
    """Record the ending and act on it. Returns the exit status, or None to start the next attempt here."""
    if not post.record.claim_closing(len(status.attempts) - 1):
        return os.EX_TEMPFAIL
    view = JobView("running") if tally.is_complete else post.job.view()
    ended_by, failure = verdict.what_ended(tally, view, is_attended=post.job.is_attended)
    status = _amend(
        status, ended=time.time(), ended_by=ended_by, failure=failure, saved_blind=tally.saved_blind
    )
    follows = verdict.what_follows(status.attempts, post.batch.policy.max_num_timeout)
    if failure is not None:
        _publish_failure(post, status, failure)
    # On disk before the requeue, which ends this process.
    status = _write(post, replace(status, state=follows.state, reason=follows.reason))
    if follows.reason:
        outlook = "it will go on" if status.state == "pending" else "it ends here"
        log.info("Run %d: %s; %s", post.run.index, follows.reason, outlook)
    return _carry_on(post, status) if status.state == "pending" else exit_status(status)


def _carry_on(post: Post, status: RunStatus) -> int | None:
    try:
        job_id = post.job.carry_on(post.batch, post.sweep_record.script_file(post.batch.number))
    except Cancelled:
        _write(post, replace(status, state="cancelled", reason="it was cancelled"))
    except SlurmError as error:
        # Still pending, for SLURM may yet start the job again by itself.
        log.error("The run could not be requeued: %s", error)
        _write(post, replace(status, reason=f"{status.reason} and could not be requeued: {error}"))
    else:
        if job_id is None:
            return None
        if job_id != status.job_id:
            _write(post, replace(status, job_id=job_id))
    return os.EX_TEMPFAIL


def _publish_failure(post: Post, status: RunStatus, failure: Failure) -> None:
    if not post.job.is_attended:
        log.error("%s", failure.report)
    path = folder.failure_log(folder.output_dir(post.sweep, post.run, status.first_job_id))
    with contextlib.suppress(OSError):  # an output folder that cannot be written may be the very failure
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", errors="backslashreplace") as file:
            file.write(f"Attempt {len(status.attempts) - 1}: {failure.report}\n\n")


def _amend(status: RunStatus, **changes: object) -> RunStatus:
    return replace(status, attempts=[*status.attempts[:-1], replace(status.attempts[-1], **changes)])


def _write(post: Post, status: RunStatus) -> RunStatus:
    post.record.write_status(status)
    return status
