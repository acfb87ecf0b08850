"""One life of a job: the runs that it has yet to do, and whether it does them here or is requeued.

Every method may block on the file system or on SLURM.
"""

import logging
import os
import time
from collections import deque

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import restart_policy
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import Cancelled, JobView

log = logging.getLogger(__name__)

_CUT_OFF_FOR_S = 900


class JobController:
    def __init__(self, context: JobContext) -> None:
        self._context, self._job = context, context.job
        self._has_claim = False
        # A leader that wakes from a freeze must find that the job has moved on without it.
        self._all = [StatusWriter(context, run, lambda: not self._is_taken()) for run in context.runs]
        self.writers = deque(writer for writer in self._all if writer.is_ours and not writer.is_cancelled())

    @property
    def exit_status(self) -> int:
        states = {writer.status.state for writer in self._all}
        return 0 if states == {"completed"} else 1 if "failed" in states else os.EX_TEMPFAIL

    def conclude(self, state: AttemptState) -> int | None:
        """Close the first run's attempt. Returns the job's exit status, or None for another attempt here."""
        writer = self.writers[0]
        is_untroubled = state.is_complete and not state.signals
        view = JobView("running") if is_untroubled else self._view(may_be_cut_off=bool(state.lost))
        goes_on = writer.end_attempt(state, view).state == "pending"
        if not goes_on:
            self._move_on()
        is_cancelled = restart_policy.is_job_cancelled(state, view, is_foreground=self._job.is_foreground)
        is_restart = writer.attempts[-1].ended_by in ("crash", "hang")
        could_stay = not (state.lost or state.has_notice or is_cancelled) and (is_restart or not goes_on)
        avoided = self._nodes_to_avoid(writer, could_stay) if self.writers and not is_cancelled else []
        stays = bool(self.writers) and could_stay and not set(avoided) & set(self._job.task.node_names)
        if not (stays or self._claim()):
            return os.EX_TEMPFAIL
        # On disk before the requeue, which ends this process.
        writer.write(state="running" if stays and goes_on else writer.status.state)
        keeping_off = f", keeping off {', '.join(avoided)}" if avoided else ""
        writer.tell("restarting it in place" if stays else f"it will go on{keeping_off}")
        if stays:
            return None
        if is_cancelled:
            self._write_all(state="cancelled", reason="it was cancelled")
        elif self.writers:
            return self._carry_on(avoided, has_lost_node=bool(writer.attempts[-1].lost_hosts))
        return self.exit_status

    def take_over(self, state: AttemptState, *, is_last: bool) -> int:
        """Close for a leader that is gone. Of several who try, one gets to; the last process always does."""
        self._has_claim = is_last
        if not self.writers or not self.writers[0].status.is_live or self._is_taken():
            return self.exit_status
        if not self.writers[0].is_open and self._job.view().phase in ("requeued", "ending"):
            return os.EX_TEMPFAIL
        self.writers[0].recall(state)
        status = self.conclude(state)
        return os.EX_TEMPFAIL if status is None else status

    def _move_on(self) -> None:
        self.writers.popleft()
        while self.writers and self.writers[0].is_cancelled():
            self.writers.popleft()
        if self.writers:
            self.writers[0].starts_late = True

    def _nodes_to_avoid(self, writer: StatusWriter, could_stay: bool) -> list[str]:
        bad = restart_policy.bad_nodes(writer.attempts)
        matters = set(bad) & set(self._job.task.node_names) if could_stay else bad
        return self._job.avoidable(bad, self._context.batch, self._context.script_file) if matters else []

    def _view(self, may_be_cut_off: bool) -> JobView:
        """Each side of a cut link blames the other. The one that SLURM answers is right, and can requeue."""
        deadline = time.monotonic() + _CUT_OFF_FOR_S
        while (view := self._job.view()).phase == "unknown" and may_be_cut_off:
            if self._is_taken() or time.monotonic() > deadline:
                break
            time.sleep(5)
        return view

    def _carry_on(self, avoided: list[str], has_lost_node: bool) -> int | None:
        try:
            job_id = self._job.carry_on(
                self._context.batch, self._context.script_file, avoided, has_lost_node=has_lost_node
            )
        except Cancelled:
            self._write_all(state="cancelled", reason="it was cancelled")
        except SlurmError as error:
            # Still pending, for SLURM may yet start the job again by itself.
            log.error("The job could not be requeued: %s", error)
            self._write_all(reason=f"it could not be requeued: {error}")
        else:
            if job_id is None:
                return None
            if job_id != self._job.task.job_id:
                self._write_all(job_id=job_id)
                self._job.give_way(job_id)
        return os.EX_TEMPFAIL

    def _write_all(self, **changes: object) -> None:
        # The first run last: whoever sees that it has changed finds the others changed too.
        for writer in reversed(self.writers):
            writer.write(**changes)

    def _claim(self) -> bool:
        self._has_claim = self._has_claim or self._context.record.claim_closing(self._job.task.life)
        return self._has_claim

    def _is_taken(self) -> bool:
        return not self._has_claim and self._context.record.is_closed(self._job.task.life)
