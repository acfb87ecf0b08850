"""The leader's control of one life of a job: which run is next, and whether it is done here or requeued."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import time
from collections import deque

from msgspec.structs import replace

from dist_runtime.errors import StartupError
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import bad_nodes, restart_policy
from dist_runtime.node.leader.attempt import AttemptMonitor
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.node.rendezvous import ControlServer
from dist_runtime.protocol.node_messages import Leave
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import AtLimit, Cancelled, JobView
from dist_runtime.system import disk, processes

log = logging.getLogger(__name__)

_CUT_OFF_FOR_S = 900
_ASK_EVERY_S = 10
_FOR_THE_REQUEUE_S = 2  # of the time that is left, which the record may not use up


async def lead(context: JobContext, controller: "JobController") -> int:
    """Run attempts until the job should end. Returns its exit status, once every supervisor is told it."""
    processes.allow_open_files(context.batch.layout.tasks)
    server = ControlServer(context)
    # In threads, like all that may block: a leader that answers no heartbeat is taken for dead.
    await asyncio.to_thread(controller.begin)
    status = None
    while status is None:
        state = await _run_attempt(context, server, controller.writers[0])
        status = await asyncio.to_thread(controller.conclude, state)
    server.broadcast(Leave(status))
    return status


async def _run_attempt(context: JobContext, server: ControlServer, writer: StatusWriter) -> AttemptState:
    state = AttemptState(context.batch.layout.world_size)
    await asyncio.to_thread(writer.open_attempt)
    await asyncio.to_thread(writer.catch_up)
    try:
        if writer.trouble is not None:
            raise StartupError(
                f"{context.sweep_record.sweep_dir} has not taken a write for {disk.PATIENCE_S} s "
                f"({writer.trouble.strerror}). Mend that disk, and use `dist-sweep resume`."
            )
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

    def begin(self) -> None:
        """Take up what earlier lives of the job have left."""
        for writer in self.writers:
            writer.record.sweep_up()
        first = self.writers[0]
        if node := self._context.sweep_record.take_failed_start(self._job.task.job_id):
            first.add_failed_start(node)
            bad_nodes.keep_sweep_off(self._context, node)
        if advice := _advice_on_cpus(self._context):
            log.warning("%s", advice)
        first.status = replace(first.status, advice=advice)

    def conclude(self, state: AttemptState) -> int | None:
        """Close the first run's attempt. Returns the job's exit status, or None for another attempt here."""
        writer = self.writers[0]
        is_untroubled = state.is_complete and not state.signals
        view = JobView("running") if is_untroubled else self._view(state)
        goes_on = writer.end_attempt(state, view).state == "pending"
        if not goes_on:
            self._move_on()
        bad_nodes.learn(self._context, writer.attempts, has_failed=writer.status.state == "failed")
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
            writer.catch_up()
            return None
        # The requeue comes first: with no record of this attempt, the next one still goes on from its save.
        deadline = state.job_deadline - _FOR_THE_REQUEUE_S if goes_on else math.inf
        if not self._claim(deadline):
            return os.EX_TEMPFAIL
        writer.write()  # on disk before the requeue, which ends this process
        writer.catch_up(deadline)
        writer.tell(f"it will go on, keeping off {', '.join(avoided)}" if avoided else "it will go on")
        if step == "cancel":
            self._write_all(state="cancelled", reason="it was cancelled")
        elif step != "end":
            # A successor must go on record, so with a disk in trouble a requeue is the better way.
            has_lost_node = bool(writer.attempts[-1].lost_hosts) and not writer.trouble
            return self._carry_on(avoided, has_lost_node)
        return 1 if writer.trouble else self.exit_status

    def take_over(self, state: AttemptState, *, is_last: bool) -> int:
        """Close the attempt of a leader that is gone. One of those who try gets to, and `is_last` always."""
        self._has_claim = is_last
        if not self.writers or not self.writers[0].status.is_live or self._is_taken():
            return self.exit_status
        writer = self.writers[0]
        if not writer.is_open and self._job.view().phase in ("requeued", "ending"):
            return os.EX_TEMPFAIL
        if not writer.is_open and self._is_closed():  # whoever closed it did not get as far as the requeue
            has_lost_node = any(attempt.lost_hosts for attempt in writer.attempts[-1:])
            self._carry_on(self._nodes_to_avoid(writer, could_stay=False), has_lost_node)
            return os.EX_TEMPFAIL
        writer.recall(state)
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
        if not could_stay:
            bad += [node for node in self._context.sweep_record.bad_nodes() if node not in bad]
        matters = set(bad) & set(self._job.task.node_names) if could_stay else bad
        return self._job.avoidable(bad, self._context.batch, self._context.script_file) if matters else []

    def _view(self, state: AttemptState) -> JobView:
        """Ask SLURM about the job, and keep asking if we may be the side of a cut link that is cut off.

        To exit meanwhile would start srun's countdown. Its kill would reach the controller once the link is
        back, and hit the job's next life, whose step has the same id.
        """
        deadline = time.monotonic() + _CUT_OFF_FOR_S
        while (view := self._job.view()).phase == "unknown" and state.lost:
            state.may_be_cut_off = True
            if time.monotonic() > deadline:
                break
            time.sleep(_ASK_EVERY_S)
        return view

    def _carry_on(self, avoided: list[str], has_lost_node: bool) -> int | None:
        try:
            job_id = self._job.carry_on(
                self._context.batch, self._context.script_file, avoided, has_lost_node=has_lost_node
            )
        except Cancelled:
            self._write_all(state="cancelled", reason="it was cancelled")
        except AtLimit as limit:
            reason = f"not submitted again yet, since its successor met the site's limit {limit}"
            self._write_all(reason=reason, handed_back_by=self._context.batch.number)
        except SlurmError as error:
            # Still pending, for SLURM may yet start the job again by itself.
            log.error("The job could not be requeued: %s", error)
            self._write_all(reason=f"it could not be requeued: {error}")
        else:
            if job_id is None:
                return None
            if job_id != self._job.task.job_id:
                self._write_all(job_id=job_id)
                if any(writer.trouble for writer in self.writers):
                    self._job.withdraw(job_id)  # it would not find its runs
                else:
                    self._job.give_way(job_id)
        return os.EX_TEMPFAIL

    def _write_all(self, **changes: object) -> None:
        # The first run last: whoever sees that it has changed finds the others changed too.
        for writer in reversed(self.writers):
            writer.write(**changes)
            writer.catch_up()

    def _claim(self, deadline: float) -> bool:
        """Whether we are to end this life of the job. If the disk cannot say, two are better than none."""
        if not self._has_claim:
            timeout_s = min(disk.PATIENCE_S, deadline - time.monotonic())
            try:
                self._has_claim = disk.insist(
                    lambda: self._context.record.claim_closing(self._job.task.life), timeout_s
                )
            except OSError:
                self._has_claim = True
        return self._has_claim

    def _is_taken(self) -> bool:
        return not self._has_claim and self._is_closed()

    def _is_closed(self) -> bool:
        with contextlib.suppress(OSError):
            return self._context.record.is_closed(self._job.task.life)
        return False


def _advice_on_cpus(context: JobContext) -> str:
    layout = context.batch.layout
    gpus = layout.gpus_per_rank * layout.ranks_per_task
    if layout.cpus_per_task or context.job.is_foreground or context.job.task.cpus > gpus:
        return ""
    return (
        "The job has only one CPU for each GPU, which starves data loading. Set hydra.launcher.cpus_per_gpu."
    )
