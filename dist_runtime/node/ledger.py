"""A run's status file, as its attempts open and close, and the requeue that follows a closing.

Every method may block on the file system or on SLURM.
"""

import contextlib
import logging
import os
import time

from msgspec.structs import replace

from dist_runtime.node import verdict
from dist_runtime.node.meeting import never_arrived
from dist_runtime.node.post import Post
from dist_runtime.node.tally import Tally
from dist_runtime.record import folder
from dist_runtime.record.status import Attempt, RunStatus
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import Cancelled, JobView

log = logging.getLogger(__name__)

_CUT_OFF_FOR_S = 900


def exit_status(status: RunStatus) -> int:
    return {"completed": 0, "failed": 1}.get(status.state, os.EX_TEMPFAIL)


class Ledger:
    def __init__(self, post: Post) -> None:
        self._post, self._task = post, post.job.task
        self._has_claim = False
        job_id = self._task.job_id
        self.status = post.record.read_status() or RunStatus("pending", job_id, job_id, attempts=[])

    @property
    def attempt(self) -> int:
        return len(self.status.attempts) - 1

    @property
    def is_ours(self) -> bool:
        """SLURM can start a job again after it has finished, or has handed its run to a successor."""
        return not self.status.is_finished and self.status.job_id == self._task.job_id

    def open_attempt(self) -> None:
        # An attempt that nobody closed went down with all of its nodes.
        earlier = [
            seen if seen.ended_by else replace(seen, ended_by="node_failure") for seen in self.status.attempts
        ]
        attempt = Attempt(job_id=self._task.job_id, hosts=self._task.node_names, started=time.time())
        self._write(state="running", reason="", attempts=[*earlier, attempt])

    def note(self, **changes: object) -> None:
        """Update the open attempt, for those who watch and for whoever may have to close it."""
        self._amend(**changes)
        with contextlib.suppress(OSError):  # a full disk is for the app's own save to report
            self._write()

    def close_attempt(self, tally: Tally) -> int | None:
        """Record the ending and act on it. Returns the exit status, or None to go on in this job."""
        job = self._post.job
        view = JobView("running") if tally.is_complete else self._view(may_be_cut_off=bool(tally.lost))
        self._end(tally, view)
        follows = verdict.what_follows(self.status.attempts, self._post.batch.policy)
        bad = verdict.bad_nodes(self.status.attempts) if follows.state == "pending" else []
        avoided = job.avoidable(bad, self._post.batch, self._post.script_file) if bad else []
        stays = (
            follows.state == "pending"
            and self.status.attempts[-1].ended_by in ("crash", "hang")
            and not (tally.lost or tally.has_notice or set(avoided) & set(self._task.node_names))
        )
        if not (stays or self._claim()):
            return os.EX_TEMPFAIL
        # On disk before the requeue, which ends this process.
        self._write(state="running" if stays else follows.state, reason=follows.reason)
        self._tell(follows, "restarting it in place" if stays else "it will go on", avoided)
        if stays:
            return None
        return self._carry_on(avoided) if follows.state == "pending" else exit_status(self.status)

    def take_over(self, tally: Tally, *, is_last: bool) -> int:
        """Close for a leader that is gone. Of several who try, one gets to; the last process always does."""
        self._has_claim = is_last
        if not (self.is_ours and self.status.is_live and (is_last or not self._is_taken())):
            return exit_status(self.status)
        last = self.status.attempts[-1] if self.status.attempts else None
        if last is not None and last.ended_by is None:
            tally.steps, tally.saved_step, tally.can_resume = last.steps, last.saved_step, last.can_resume
            tally.lost = [never_arrived(host) for host in last.lost_hosts] or tally.lost
        elif self._post.job.view().phase in ("requeued", "ending"):
            return os.EX_TEMPFAIL
        else:
            attempt = Attempt(job_id=self._task.job_id, hosts=self._task.node_names, started=time.time())
            self.status = replace(self.status, attempts=[*self.status.attempts, attempt])
        return self.close_attempt(tally) or os.EX_TEMPFAIL

    def _view(self, may_be_cut_off: bool) -> JobView:
        """Each side of a cut link blames the other. The one that SLURM answers is right, and can requeue."""
        deadline = time.monotonic() + _CUT_OFF_FOR_S
        while (view := self._post.job.view()).phase == "unknown" and may_be_cut_off:
            if self._is_taken() or time.monotonic() > deadline:
                break
            time.sleep(5)
        return view

    def _end(self, tally: Tally, view: JobView) -> None:
        ended_by, failure = verdict.what_ended(tally, view, is_attended=self._post.job.is_attended)
        # As SLURM ends a job, it kills supervisors on nodes that are sound.
        lost = [loss.host for loss in tally.lost if ended_by in ("node_failure", "crash")]
        self._amend(
            ended=time.time(),
            ended_by=ended_by,
            failure=failure,
            fallout=tally.fallout if failure or tally.is_complete else "",
            lost_hosts=[host for host in dict.fromkeys(lost) if host in self._task.node_names],
            steps=tally.steps,
            saved_step=tally.saved_step,
            saved_blind=tally.saved_blind,
            can_resume=tally.can_resume,
        )

    def _carry_on(self, avoided: list[str]) -> int | None:
        try:
            job_id = self._post.job.carry_on(self._post.batch, self._post.script_file, avoided)
        except Cancelled:
            self._write(state="cancelled", reason="it was cancelled")
        except SlurmError as error:
            # Still pending, for SLURM may yet start the job again by itself.
            log.error("The run could not be requeued: %s", error)
            self._write(reason=f"{self.status.reason} and could not be requeued: {error}")
        else:
            if job_id is None:
                return None
            if job_id != self.status.job_id:
                self._write(job_id=job_id)
        return os.EX_TEMPFAIL

    def _tell(self, follows: verdict.Verdict, outlook: str, avoided: list[str]) -> None:
        attempt, goes_on = self.status.attempts[-1], follows.state == "pending"
        # An attended run's last failure is for the launcher to show.
        if attempt.account and (goes_on or not self._post.job.is_attended):
            log.error("%s", attempt.account)
        if attempt.failure is not None:
            path = folder.failure_log(self._post.output_dir(self.status.first_job_id))
            with contextlib.suppress(
                OSError
            ):  # an output folder that cannot be written may be the very failure
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", errors="backslashreplace") as file:
                    file.write(f"Attempt {self.attempt}: {attempt.account}\n\n")
        if follows.reason:
            outlook += f", keeping off {', '.join(avoided)}" * bool(avoided)
            log.info(
                "Run %d: %s; %s", self._post.run.index, follows.reason, outlook if goes_on else "it ends here"
            )

    def _claim(self) -> bool:
        self._has_claim = self._has_claim or self._post.record.claim_closing(self._task.life)
        return self._has_claim

    def _is_taken(self) -> bool:
        return not self._has_claim and self._post.record.is_closed(self._task.life)

    def _amend(self, **changes: object) -> None:
        attempts = self.status.attempts
        self.status = replace(self.status, attempts=[*attempts[:-1], replace(attempts[-1], **changes)])

    def _write(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)
        if not self._is_taken():  # a leader that wakes from a freeze finds that the run has moved on
            self._post.record.write_status(self.status)
