"""The leader's control of one life of a job: what follows each attempt, and how the job ends or goes on."""

import contextlib
import logging
import math
import os
import threading
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import bad_nodes, restart_policy
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.backlog import Backlog
from dist_runtime.node.leader.queue_backlog import QueueBacklog
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.record.status import CANCELLED
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import AtLimit, Cancelled, JobView
from dist_runtime.system import disk

log = logging.getLogger(__name__)

_CUT_OFF_FOR_S = 900
_ASK_EVERY_S = 10
_FOR_THE_REQUEUE_S = 2  # of the time that is left, which the record may not use up


@dataclass
class _Departure:
    """What the attempts that have ended ask of the job, once none is under way."""

    steps: set[restart_policy.Step] = field(default_factory=set)
    avoided: list[str] = field(default_factory=list)
    has_lost_node: bool = False
    has_disk_trouble: bool = False


class JobController:
    """Carries out the restart policy. Every method may block on the file system or on SLURM."""

    def __init__(self, context: JobContext) -> None:
        self._context, self._job = context, context.job
        self._has_claim, self._claiming = False, threading.Lock()
        self._departure = _Departure()
        # A leader that wakes from a freeze must find that the job has moved on without it.
        queue, may_write = context.queue, lambda: not self._is_taken()
        self.backlog = QueueBacklog(context, queue, may_write) if queue else Backlog(context, may_write)

    @property
    def writers(self) -> list[StatusWriter]:
        """One for each run that the job holds and has yet to finish."""
        return self.backlog.writers

    @property
    def is_leaving(self) -> bool:
        """Whether no further attempt may start in this allocation."""
        return not self._departure.steps.isdisjoint(["requeue", "cancel", "end"])

    @property
    def exit_status(self) -> int:
        if self.backlog.states <= {"completed"}:
            return 0
        return 1 if "failed" in self.backlog.states else os.EX_TEMPFAIL

    def begin(self) -> None:
        """Take up what earlier lives of the job have left."""
        self.backlog.open()
        self.backlog.succeed_earlier_lives()
        for writer in self.writers:
            writer.record.sweep_up()
        for first in self.writers[:1]:
            if node := self._context.sweep_record.take_failed_start(self._job.task.job_id):
                first.add_failed_start(node)
                bad_nodes.keep_sweep_off(self._context, node)
            if advice := _advice_on_cpus(self._context):
                log.warning("%s", advice)
            first.status = replace(first.status, advice=advice)

    def close_attempt(self, writer: StatusWriter, state: AttemptState) -> bool:
        """Put an attempt's end on record. Returns whether its slot can take another."""
        is_done = state.is_complete or state.stopped_early_at is not None
        is_untroubled = is_done and not (state.signals or state.lost)
        view = JobView("running") if is_untroubled else self._view(state)
        if self._is_taken():  # another life or job may have the run by now
            self._departure.steps.add("end")
            return False
        writer.end_attempt(state, view)
        goes_on = writer.status.is_live
        if is_done and not is_untroubled:  # the job may be killed while we wait for SLURM's commands
            writer.write()
        bad_nodes.learn(self._context, writer.attempts, has_failed=writer.status.state == "failed")
        step, avoided = self._next_step(writer, state, view, goes_on)
        departure = self._departure
        departure.steps.add(step)
        departure.avoided += avoided
        if step in ("stay", "retire slot"):
            is_next = step == "stay" and goes_on and self._context.batch.slots.count == 1
            writer.write(state="running" if is_next else writer.status.state)
            writer.tell("restarting it in place")
            writer.catch_up()
        else:
            # The requeue comes first: with no record of this attempt, the next still goes on from its save.
            deadline = state.job_deadline - _FOR_THE_REQUEUE_S if goes_on else math.inf
            if not self._claim(deadline):
                return False
            writer.write()  # on disk before the requeue, which ends this process
            writer.catch_up(deadline)
            writer.tell(f"it will go on, keeping off {', '.join(avoided)}" if avoided else "it will go on")
            departure.has_lost_node |= bool(writer.attempts[-1].lost_hosts)
            departure.has_disk_trouble |= writer.trouble is not None
        if not goes_on:
            self.backlog.remove(writer)
        return step == "stay"

    def leave(self) -> int | None:
        """End the job or carry it on, now that no attempt is under way.

        Returns its exit status, or None if it goes on in this process.
        """
        departure, self._departure = self._departure, _Departure()
        if not self._claim(math.inf):
            return os.EX_TEMPFAIL
        if "cancel" in departure.steps:
            self.backlog.write_all(state="cancelled", reason=CANCELLED)
        status: int | None = 1 if departure.has_disk_trouble else self.exit_status
        if departure.steps.isdisjoint(["cancel", "end"]) and self.backlog.has_runs():
            status = self._carry_on(departure)
        if status is not None:
            self.backlog.close()
        return status

    def take_over(self, state: AttemptState, *, is_last: bool) -> int:
        """Close the attempts of a leader that is gone. One of those who try gets to, and `is_last` always."""
        self._has_claim = is_last
        if not self._is_taken():
            self.backlog.open()
        if not self.writers or not self.writers[0].status.is_live or self._is_taken():
            return self.exit_status
        under_way = [writer for writer in self.writers if writer.is_open]
        if not under_way and self._job.view().phase in ("requeued", "ending"):
            return os.EX_TEMPFAIL
        if not under_way and self._is_closed():  # whoever closed it did not get as far as the requeue
            first = self.writers[0]
            has_lost_node = any(attempt.lost_hosts for attempt in first.attempts[-1:])
            avoided = self._nodes_to_avoid(first, could_stay=False)
            self._carry_on(_Departure(avoided=avoided, has_lost_node=has_lost_node))
            return os.EX_TEMPFAIL
        for writer in under_way or self.writers[:1]:
            writer.recall(state)
            self.close_attempt(writer, state)
        if "retire slot" in self._departure.steps:  # with no leader, no slot is left
            self._departure.steps.add("requeue")
        status = self.leave() if self.is_leaving else None
        return os.EX_TEMPFAIL if status is None else status

    def _next_step(
        self, writer: StatusWriter, state: AttemptState, view: JobView, goes_on: bool
    ) -> tuple[restart_policy.Step, list[str]]:
        """What the job does after this attempt, and the nodes that it should keep off."""
        ended, is_shared = writer.attempts[-1], self._context.queue is not None
        # A job that cannot start at all would fail one of the queue's runs in each life.
        has_not_started = ended.failure is not None and ended.failure.kind in ("setup", "rendezvous")
        is_hopeless = has_not_started and not (state.has_supervisors or goes_on)
        step = restart_policy.what_follows_for_job(
            state,
            ended,
            is_cancelled=restart_policy.is_job_cancelled(state, view, is_foreground=self._job.is_foreground),
            run_goes_on=goes_on,
            has_runs=not is_hopeless if is_shared else goes_on or self.backlog.has_runs(besides=writer),
        )
        if step in ("cancel", "end") or (step == "stay" and ended.slots.count > 1):
            return step, []
        avoided = self._nodes_to_avoid(writer, could_stay=step == "stay")
        if step == "stay" and set(avoided).isdisjoint(self._job.task.node_names):
            return step, []
        return "requeue" if step == "stay" else step, avoided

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

    def _carry_on(self, departure: _Departure) -> int | None:
        batch, avoided = self._context.batch, list(dict.fromkeys(departure.avoided))
        # A requeued job would wait until SLURM gives a lost node up, and 22.05 then leaks its next GPUs.
        # It would also keep a time limit that backfill has cut down. But a successor must go on record.
        prefers_successor = (departure.has_lost_node or batch.has_time_min) and not departure.has_disk_trouble
        try:
            job_id = self._job.carry_on(
                batch, self._context.script_file, avoided, prefers_successor=prefers_successor
            )
        except Cancelled:
            self.backlog.write_all(state="cancelled", reason=CANCELLED)
        except AtLimit as limit:
            self.backlog.hand_back(
                f"not submitted again yet, since its successor met the site's limit {limit}"
            )
        except SlurmError as error:
            # Still pending, for SLURM may yet start the job again by itself.
            log.error("The job could not be requeued: %s", error)
            self.backlog.write_all(reason=f"it could not be requeued: {error}")
        else:
            if job_id is None:
                return None
            if job_id != self._job.task.job_id:
                if self.backlog.pass_on(job_id):
                    self._job.give_way(job_id)
                else:
                    self._job.withdraw(job_id)  # it would not find its runs
        return os.EX_TEMPFAIL

    def _claim(self, deadline: float) -> bool:
        """Whether we are to end this life of the job. If the disk cannot say, two are better than none."""
        with self._claiming:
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
        if self._has_claim or not self._is_closed():
            return False
        with self._claiming:  # another slot's thread may have closed it just now
            return not self._has_claim

    def _is_closed(self) -> bool:
        with contextlib.suppress(OSError):
            return self._context.record.is_closed(self._job.task.life)
        return False


def _advice_on_cpus(context: JobContext) -> str:
    layout = context.batch.layout
    gpus = context.batch.slots.gpus(layout) // layout.tasks_per_node
    if layout.cpus_per_task or context.job.is_foreground or context.job.task.cpus > gpus:
        return ""
    return (
        "The job has only one CPU for each GPU, which starves data loading. Set hydra.launcher.cpus_per_gpu."
    )
