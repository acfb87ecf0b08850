"""The leader's control of one life of a job: which run is next, and whether it is done here or requeued."""

import asyncio
import logging
import os
import socket
import time
from collections import deque

from dist_runtime.errors import StartupError
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import restart_policy
from dist_runtime.node.leader.attempt import AttemptMonitor
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.node.rendezvous import ControlServer
from dist_runtime.protocol.node_messages import Leave
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import Cancelled, JobView
from dist_runtime.system import processes

log = logging.getLogger(__name__)

_CUT_OFF_FOR_S = 900


async def lead(context: JobContext, controller: "JobController") -> int:
    """Run attempts until the job should end. Returns its exit status, once every supervisor is told it."""
    processes.allow_open_files(context.batch.layout.tasks)
    server = ControlServer(context)
    # In threads, like all that may block: a leader that answers no heartbeat is taken for dead.
    for writer in controller.writers:
        await asyncio.to_thread(writer.record.sweep_up)
    status = None
    while status is None:
        state = await _run_attempt(context, server, controller.writers[0])
        status = await asyncio.to_thread(controller.conclude, state)
    server.broadcast(Leave(status))
    return status


async def _run_attempt(context: JobContext, server: ControlServer, writer: StatusWriter) -> AttemptState:
    state = AttemptState(context.batch.layout.world_size)
    await asyncio.to_thread(writer.open_attempt)
    try:
        state.lost = await server.gather(lambda absent: writer.note(lost_hosts=absent))
        if not state.lost:
            await AttemptMonitor(context, server, writer, state).run()
    except StartupError as error:
        state.fail(Failure(socket.gethostname(), f"cannot start: {error}", "setup"))
    return state


class JobController:
    """Carries out the restart policy. Every method may block on the file system or on SLURM.

    Attributes:
        writers: One for each run that the job has yet to do, the current one first.
    """

    def __init__(self, context: JobContext) -> None:
        self._context, self._job = context, context.job
        self._has_claim = False
        # A leader that wakes from a freeze must find that the job has moved on without it.
        self._all = [StatusWriter(context, run, lambda: not self._is_taken()) for run in context.runs]
        self.writers = deque(writer for writer in self._all if writer.is_ours and not writer.is_cancelled())

    @property
    def exit_status(self) -> int:
        states = {writer.status.state for writer in self._all}
        if states == {"completed"}:
            return 0
        return 1 if "failed" in states else os.EX_TEMPFAIL

    def conclude(self, state: AttemptState) -> int | None:
        """Close the first run's attempt. Returns the job's exit status, or None for another attempt here."""
        writer = self.writers[0]
        is_untroubled = state.is_complete and not state.signals
        view = JobView("running") if is_untroubled else self._view(may_be_cut_off=bool(state.lost))
        goes_on = writer.end_attempt(state, view).state == "pending"
        if not goes_on:
            self._move_on()
        step = restart_policy.what_follows_for_job(
            state,
            writer.attempts[-1],
            is_cancelled=restart_policy.is_job_cancelled(state, view, is_foreground=self._job.is_foreground),
            run_goes_on=goes_on,
            has_runs=bool(self.writers),
        )
        avoided = (
            self._nodes_to_avoid(writer, could_stay=step == "stay") if step in ("stay", "requeue") else []
        )
        if step == "stay" and set(avoided).isdisjoint(self._job.task.node_names):
            writer.write(state="running" if goes_on else writer.status.state)
            writer.tell("restarting it in place")
            return None
        if not self._claim():
            return os.EX_TEMPFAIL
        writer.write()  # on disk before the requeue, which ends this process
        writer.tell(f"it will go on, keeping off {', '.join(avoided)}" if avoided else "it will go on")
        if step == "cancel":
            self._write_all(state="cancelled", reason="it was cancelled")
        elif step != "end":
            return self._carry_on(avoided, has_lost_node=bool(writer.attempts[-1].lost_hosts))
        return self.exit_status

    def take_over(self, state: AttemptState, *, is_last: bool) -> int:
        """Close the attempt of a leader that is gone. One of those who try gets to, and `is_last` always."""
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
        """Ask SLURM about the job, and keep asking if we may be the side of a cut link that is cut off."""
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
