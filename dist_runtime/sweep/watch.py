"""Waiting for runs: by their records, and by the scheduler for jobs that die without a word."""

from collections.abc import Iterator

from msgspec.structs import replace

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.status import RunStatus
from dist_runtime.scheduler.interface import Scheduler


def watch(
    record: SweepRecord, scheduler: Scheduler, job_ids: dict[int, str]
) -> Iterator[tuple[int, RunStatus]]:
    """Yields each run once, as it ends."""
    waiting = dict(job_ids)
    while waiting:
        scheduler.pause()
        # Asked first: whatever a job that is over by now has written, we read below.
        ended = scheduler.ended(list(waiting.values()))
        for index, job_id in list(waiting.items()):
            status = record.run(index).read_status() or RunStatus("pending", job_id, job_id, attempts=[])
            if status.state in ("pending", "running") and status.job_id in ended:
                status = _abandoned(status, ended[status.job_id], scheduler.last_words(status.job_id))
            if status.state in ("pending", "running"):
                waiting[index] = status.job_id
            else:
                del waiting[index]
                yield index, status


def _abandoned(status: RunStatus, how: str, last_words: str) -> RunStatus:
    before = f" (before that, {status.reason})" if status.reason else ""
    logs = f" Its logs end with:\n{last_words}" if last_words else ""
    if not last_words and not status.attempts and "FAILED" in how:
        logs = " It wrote no log. Is the sweep folder on a file system that the nodes share?"
    reason = f"job {status.job_id} {how} and left no result{before}.{logs}"
    return replace(status, state="cancelled" if "CANCELLED" in how else "failed", reason=reason)
