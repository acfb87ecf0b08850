"""One run's status file, as its attempts open and close. Every method may block on the file system."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import crowding, restart_policy
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.rendezvous import never_arrived
from dist_runtime.record import folder, metrics
from dist_runtime.record.plan import FORMAT, Run
from dist_runtime.record.status import CANCELLED, Attempt, Failure, RunStatus
from dist_runtime.scheduler.interface import JobView
from dist_runtime.system import backoff, disk, files
from dist_runtime.system.files import DamagedRecord

log = logging.getLogger(__name__)


class StatusWriter:
    """Keeps one run's status in memory, and writes it while this job has the run.

    A write that the disk refuses raises nothing. The next one catches up.
    """

    def __init__(self, context: JobContext, run: Run, may_write: Callable[[], bool]) -> None:
        self._context, self._may_write = context, may_write
        self._task, self._plan = context.job.task, context.batch.plan
        self.run, self.record = run, context.sweep_record.run(run.index)
        self.starts_late = False
        self.trouble: OSError | None = None  # why the file lags behind
        self._troubled_since = math.inf
        self.status = self._take(self.record.read_status())

    @property
    def attempt(self) -> int:
        return len(self.status.attempts) - 1

    @property
    def attempts(self) -> list[Attempt]:
        """The attempts that count against the budgets, which `resume` renews."""
        return [attempt for attempt in self.status.attempts if attempt.plan == self._plan]

    @property
    def output_dir(self) -> Path:
        return folder.output_dir(self._context.sweep, self.run, self.status.first_job_id)

    @property
    def is_open(self) -> bool:
        """Whether an attempt of this life of the job is under way."""
        return any(
            last.ended_by is None and last.life in ("", self._task.life) for last in self.attempts[-1:]
        )

    @property
    def is_ours(self) -> bool:
        """Whether this job has the run to do.

        SLURM can start a job again after it has finished, or has handed its run to a successor.
        """
        status = self.status
        may_go_on = status.is_live if self._context.queue else not status.is_finished
        is_open_to_us = may_go_on and status.handed_back_by is None
        return is_open_to_us and (status.plan, status.job_id) == (self._plan, self._task.job_id)

    def is_cancelled(self) -> bool:
        """Whether `dist-sweep cancel` or `resume` has taken the run from this job."""
        with contextlib.suppress(OSError):
            return self.record.is_cancelled(self._plan)
        return False

    def is_taken(self) -> bool:
        """Whether another process has closed this life of the job."""
        return not self._may_write()

    def end_if_cancelled(self) -> bool:
        """Whether the run is cancelled. If so, the record no longer says that it is running."""
        if (is_cancelled := self.is_cancelled()) and self.status.state == "running":
            self.write(state="cancelled", reason=CANCELLED)
        return is_cancelled

    def settle(self) -> bool:
        """Whether the run is to have another attempt. If not, and the record does not say so, it now does."""
        if self.end_if_cancelled():
            return False
        attempts = [_as_ended(attempt) for attempt in self.attempts]
        # Nobody has judged an attempt that went down with all of its nodes.
        if attempts and self.attempts[-1].ended_by is None and attempts[-1].ended_by == "node_failure":
            follows = restart_policy.what_follows_for_run(attempts, self._context.batch.policy)
            if follows.state == "failed":
                self._amend(ended_by="node_failure")
                self.write(state="failed", reason=follows.reason)
                self.tell("")
                return False
        return True

    def open_attempt(self, slot: int = 0) -> None:
        """Put a new attempt on record as running."""
        self._add_attempt()
        self._amend(slot=slot)
        self.write(state="running", reason="")

    def add_failed_start(self, node: str) -> None:
        """Add an attempt for a life of the job in which Python did not start on this node."""
        failure = Failure(node, "could not start Python. The job's batch log says why.", "lost")
        self._add_attempt()
        self._amend(
            hosts=[node], ended=time.time(), ended_by="node_failure", failure=failure, lost_hosts=[node]
        )

    def note(self, **changes: object) -> None:
        """Update the open attempt, for those who watch and for whoever may have to close it."""
        self._amend(**changes)
        self.write()

    def warn(self, text: str) -> None:
        """Log a warning about the result and put it on record, unless an earlier attempt has."""
        if text not in self.status.warnings:
            log.warning("Run %d warning: %s", self.run.index, text)
            self.write(warnings=[*self.status.warnings, text])

    def recall(self, state: AttemptState) -> None:
        """Fill `state` with what a leader that is gone had noted. If it had no attempt open, begin one."""
        if not self.is_open:
            self._add_attempt()
        last = self.status.attempts[-1]
        state.steps, state.saved_step, state.can_resume = last.steps, last.saved_step, last.can_resume
        state.is_cancelled = False  # the last run that it served for may have been
        state.lost = [never_arrived(host) for host in last.lost_hosts] or state.lost

    def end_attempt(self, state: AttemptState, view: JobView) -> None:
        """Close the open attempt and decide what follows for the run. The next `write` records both."""
        state.is_cancelled = state.is_cancelled or self.is_cancelled()
        ended_by, failure = restart_policy.what_ended(
            state, view, is_foreground=self._context.job.is_foreground
        )
        failure = crowding.excuse_the_node(failure, self.attempts)
        # As SLURM ends a job, it kills supervisors on nodes that are sound.
        is_left_to_run = ended_by == "completed" and view.phase == "running" and not state.signals
        has_evidence = (ended_by in ("node_failure", "crash") or is_left_to_run) and not state.may_be_cut_off
        lost = [loss.host for loss in state.lost if has_evidence]
        if failure is not None and failure.kind == "exception":
            self.write()  # to learn whether the sweep folder may be why
        result = state.result if state.is_complete else None
        self._amend(
            disk_trouble=str(self.trouble.strerror) if self.trouble and failure else "",
            ended=time.time(),
            ended_by=ended_by,
            failure=failure,
            secondary_failures=state.secondary_failures if failure or state.is_complete else "",
            lost_hosts=[host for host in dict.fromkeys(lost) if host in self._task.node_names],
            steps=state.steps,
            saved_step=state.saved_step,
            saved_in=state.saved_in or self.attempts[-1].saved_in,
            usage=state.usage or self.attempts[-1].usage,
            saved_blind=state.saved_blind,
            can_resume=state.can_resume,
            result=result,
        )
        follows = restart_policy.what_follows_for_run(self.attempts, self._context.batch.policy)
        self.status = replace(self.status, state=follows.state, reason=follows.reason, result=result)
        if not self.status.is_live and (not state.is_complete or self.attempt > 0):
            latest, search = self._record_latest_metrics(), self._context.batch.search
            if search is not None and state.stopped_early_at is not None and not state.is_complete:
                result = metrics.as_strict_json(latest).get(str(search.metric))
                self._amend(result=result)
                self.status = replace(self.status, result=result, stopped_early_at=state.stopped_early_at)
                if why := state.why_not_saved:
                    self.warn(
                        f"When the trial was stopped early, its last step may not have been saved: {why}"
                    )

    def tell(self, outlook: str) -> None:
        """Log how the last attempt ended and what comes next, and add a failure to `failure.log`."""
        attempt, status = self.status.attempts[-1], self.status
        # On the terminal, the launcher shows a run's last failure itself.
        if attempt.account and (status.is_live or not self._context.has_terminal):
            log.error("%s", attempt.account)
        if attempt.failure is not None:
            path = folder.failure_log(self.output_dir)
            # An output folder that cannot be written may be the very failure.
            with contextlib.suppress(OSError):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("a", errors="backslashreplace") as file:
                    file.write(f"Attempt {self.attempt}: {attempt.account}\n\n")
        if status.reason:
            log.info(
                "Run %d: %s; %s", self.run.index, status.reason, outlook if status.is_live else "it ends here"
            )

    def write(self, **changes: object) -> None:
        """Change the status, and write it unless another process has taken the run over."""
        self.status = replace(self.status, **changes)
        try:
            if self._may_write() and not self._is_superseded():
                self.record.write_status(self.status)
        except OSError as error:
            if self.trouble is None:
                log.warning(
                    "Run %d: its record cannot be written, and will catch up: %s", self.run.index, error
                )
            self.trouble, self._troubled_since = error, min(self._troubled_since, time.monotonic())
        else:
            self.trouble, self._troubled_since = None, math.inf

    def catch_up(self, deadline: float = math.inf) -> None:
        """Write again until the disk takes it, until this monotonic time, or until its trouble has lasted."""
        for _ in backoff.tries(min(deadline, self._troubled_since + disk.PATIENCE_S) - time.monotonic()):
            if self.trouble is not None:
                self.write()
            if self.trouble is None:
                return

    def _record_latest_metrics(self) -> metrics.Values:
        """Take them from the history, since a rank that was killed has not put its last on record."""
        latest = metrics.read_latest(self.record.metrics_file)
        with contextlib.suppress(OSError):
            latest |= metrics.latest_of(metrics.read_kept(metrics.history_file(self.output_dir)))
            if latest and self._may_write() and not self._is_superseded():
                files.write(self.record.metrics_file, latest)
        return latest

    def _take(self, found: RunStatus | None) -> RunStatus:
        """The status with which this job begins. It claims a run that no job of our batch has had."""
        if self._context.queue and found and found.plan == self._plan and found.is_live:
            return replace(found, job_id=self._task.job_id)  # the queue has given it to this life
        handed_back_by = found.handed_back_by if found and found.plan == self._plan else None
        is_new = found is None or (found.plan < self._plan and not found.has_completed(self.run))
        if found and not is_new and (handed_back_by is None or handed_back_by >= self._context.batch.number):
            return found
        owner = self._task.job_id
        if self._context.queue is None:  # a second job has it only if SLURM took a batch that it denied
            owner = disk.insist(lambda: self.record.claim(self._plan, self._task.job_id, handed_back_by))
        past = found or RunStatus(FORMAT, "pending", self._plan, owner, owner, [])
        return replace(
            past,
            state="pending",
            plan=self._plan,
            job_id=owner,
            reason="",
            result=None,
            handed_back_by=None,
            stopped_early_at=None,
        )

    def _is_superseded(self) -> bool:
        """Whether the run has been resumed, or has completed, without this writer."""
        with contextlib.suppress(DamagedRecord, OSError):
            found = self.record.read_status() or self.status
            has_completed = found.state == "completed" != self.status.state
            return found.plan > self._plan or (found.plan == self._plan and has_completed)
        return False

    def _add_attempt(self) -> None:
        task = self._task
        new = Attempt(
            self._plan,
            task.job_id,
            task.node_names,
            time.time(),
            started_late=self.starts_late,
            life=task.life,
            slots=self._context.batch.slots,
        )
        self.status = replace(self.status, attempts=[*map(_as_ended, self.status.attempts), new])

    def _amend(self, **changes: object) -> None:
        attempts = self.status.attempts
        self.status = replace(self.status, attempts=[*attempts[:-1], replace(attempts[-1], **changes)])


def _as_ended(attempt: Attempt) -> Attempt:
    return replace(attempt, ended_by=attempt.ended_by or attempt.presumed_end)
