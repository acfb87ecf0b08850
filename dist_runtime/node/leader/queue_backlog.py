"""The runs that a job claims from the queue which it shares with other jobs."""

import contextlib
import logging
import math
import time
from collections.abc import Callable

from msgspec.structs import replace

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.backlog import Backlog
from dist_runtime.node.leader.searching import Searcher
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.record.plan import Plan, Run
from dist_runtime.record.queue import Claimer, Life, QueueRecord
from dist_runtime.scheduler.interface import Peer
from dist_runtime.system import disk, files

log = logging.getLogger(__name__)

_ASK_EVERY_S = 60
_LEAST_FAILURES = 8  # before a job leaves the queue to the others


class QueueBacklog(Backlog):
    """The runs that the job has claimed from its group's queue."""

    def __init__(self, context: JobContext, queue: QueueRecord, may_write: Callable[[], bool]) -> None:
        task, batch = context.job.task, context.batch
        group = files.read(context.sweep_record.plan_file(queue.plan), Plan).groups[queue.group]
        self._queue, self._claimer = queue, Claimer(queue, group.runs, task.life)
        self._record = queue.life(task.life)
        self._life = self._record.read() or Life(
            task.job_id, batch.number, batch.slots.count, time.time(), task.cluster, restarts=task.restarts
        )
        self._searcher = Searcher(context, batch.search, group.runs) if batch.search else None
        self._unready: Run | None = None  # claimed, before the disk refused what had to follow
        self._asked_at = -math.inf
        self._is_relieved: bool | None = None  # asked only once
        super().__init__(context, may_write)

    @property
    def states(self) -> set[str]:
        return super().states | ({"failed"} if self._life.has_failed_runs else set())

    def open(self) -> None:
        if self._life.ended is None and not self.writers:
            disk.insist(lambda: self._record.write(self._life))
            disk.insist(lambda: self._succeed(dict))
            if self.claim(is_idle=True) and self._searcher:
                self._searcher.warm_up()

    def claim(self, *, is_idle: bool) -> StatusWriter | None:
        try:
            # Runs that are under way must not wait for the disk.
            return disk.insist(lambda: self._claim(is_idle), None if is_idle else 0)
        except OSError:
            if is_idle:
                raise
            return None

    def has_runs(self, besides: StatusWriter | None = None) -> bool:
        if super().has_runs(besides) or self._unready:
            return True
        with contextlib.suppress(OSError):
            if self._gives_way():
                return False
            takes_new = not self._is_halted()
            if not self._claimer.has_more(takes_new=takes_new) and self._claimer.others():
                self._succeed(self._context.job.peers)  # near its time limit, a job has stopped looking
            return self._claimer.has_more(takes_new=takes_new)
        return True

    def remove(self, writer: StatusWriter) -> None:
        super().remove(writer)
        if not writer.trouble and self._may_write():  # else its end is not on record
            self._claimer.drop(writer.run)
        if self._searcher and (reason := self._searcher.note_end(writer.status)):
            log.error("No further trial is started: %s", reason)
            with contextlib.suppress(OSError):
                self._queue.halt(reason)

    def hand_back(self, reason: str) -> None:
        self.write_all(reason=reason)
        disk.insist(self._queue.hand_back)

    def pass_on(self, successor: str) -> bool:
        super().pass_on(successor)
        self._life = replace(self._life, successor=successor, ended=time.time())
        with contextlib.suppress(OSError):
            disk.insist(lambda: self._record.write(self._life))
            return True
        return False

    def close(self) -> None:
        with contextlib.suppress(OSError):  # then SLURM tells the others
            ended, has_failed = self._life.ended or time.time(), "failed" in self.states
            self._record.write(replace(self._life, ended=ended, has_failed_runs=has_failed))

    def _close_earlier_lives(self) -> None:
        """`open` has done so, as for the lives of other jobs."""

    def _first_writers(self) -> list[StatusWriter]:
        if self._life.ended is not None:  # other jobs may have its runs by now
            return []
        return list(filter(None, map(self._writer, self._claimer.held())))

    def _claim(self, is_idle: bool) -> StatusWriter | None:
        if not self._may_write() or (self._unready is None and not self._is_halted() and self._gives_way()):
            return None
        if writer := self._claim_free():
            return writer
        is_due = is_idle or time.monotonic() - self._asked_at > _ASK_EVERY_S
        if is_due:
            self._asked_at = time.monotonic()
        peers = self._succeed(self._context.job.peers if is_due else dict)
        if (writer := self._claim_free()) is None and peers:
            self._cancel_pending(peers)
        return writer

    def _claim_free(self) -> StatusWriter | None:
        takes_new = not self._is_halted()
        while (run := self._unready or self._claimer.claim(takes_new=takes_new)) is not None:
            self._unready = run
            writer, self._unready = self._take_up(run), None
            if writer is not None:
                self._all.append(writer)
                self.writers.append(writer)
                return writer
            self._claimer.drop(run)
        return None

    def _is_halted(self) -> bool:
        return bool(self._searcher and self._queue.why_halted())

    def _gives_way(self) -> bool:
        """Whether to leave the rest to other jobs, since this life has done nothing but fail its share.

        On a node that lacks a mount, say, it would fail the whole queue before a sound job ends one run.
        """
        if any(map(_has_got_under_way, self._all)):
            return False
        failures = sum(writer.status.state == "failed" for writer in self._all)
        if failures < max(_LEAST_FAILURES, self._context.batch.runs_per_job):
            return False
        if self._is_relieved is None:
            self._is_relieved = self._ask_for_relief()
        return self._is_relieved

    def _ask_for_relief(self) -> bool:
        """Put on record that this life only fails. Returns whether the queue has a live job that does not."""
        # On record first, so that two jobs never leave the runs to each other.
        self._life = replace(self._life, only_fails=True)
        self._record.write(self._life)
        lives = (life for name in self._queue.lives() if (life := self._queue.life(name).read()))
        failing, peers = {life.job_id for life in lives if life.only_fails}, self._context.job.peers()
        live = {job_id: peer for job_id, peer in peers.items() if peer.is_pending or peer.is_running}
        return not failing.issuperset(self._of_this_queue(live))

    def _take_up(self, run: Run) -> StatusWriter | None:
        """The writer for a run that has been claimed, unless it has ended or is cancelled."""
        writer = self._writer(run)
        if writer is None or not writer.is_ours or writer.end_if_cancelled():
            return None
        writer.record.sweep_up()
        try:
            if self._searcher:
                self._searcher.give_point(writer)
        except files.DamagedRecord as error:
            writer.write(state="failed", reason=str(error))
            return None
        return writer

    def _writer(self, run: Run) -> StatusWriter | None:
        try:
            return StatusWriter(self._context, run, self._may_write)
        except files.DamagedRecord as error:
            log.warning("Run %d is left out: %s", run.index, error)
            return None

    def _succeed(self, ask: Callable[[], dict[str, Peer]]) -> dict[str, Peer]:
        """Free the runs of lives that are over. Returns what `ask` has said of the user's jobs."""
        lives = self._claimer.others()  # first, so that each of them had started when SLURM was asked
        peers = ask()
        self._claimer.succeed(name for name, life in lives.items() if self._is_over(name, life, peers))
        return peers

    def _is_over(self, name: str, life: Life, peers: dict[str, Peer]) -> bool:
        """Whether there is evidence that another life has ended. An answer that lacks our own job is none."""
        is_our_past = life.job_id == self._life.job_id and life.restarts <= self._life.restarts
        if life.ended is not None or is_our_past:
            return True
        if self._life.job_id not in peers or life.cluster != self._life.cluster:
            return False
        peer = peers.get(life.job_id)
        return peer is None or peer.is_pending or (peer.is_running and peer.life != name)

    def _cancel_pending(self, peers: dict[str, Peer]) -> None:
        """Cancel the queue's jobs that wait to start. One that is held may be about to succeed another."""
        # A job with a life that we have not yet succeeded may have to come back for its runs.
        unsettled = {life.job_id for life in self._claimer.others().values()}
        waiting = {
            job_id: peer
            for job_id, peer in peers.items()
            if peer.is_pending and not peer.is_held and job_id not in unsettled
        }
        if needless := self._of_this_queue(waiting):
            log.info("No run is left for the jobs %s, which are cancelled", ", ".join(needless))
            self._context.job.cancel_pending(needless)

    def _of_this_queue(self, peers: dict[str, Peer]) -> list[str]:
        """The ids of those among these jobs that take their runs from the same queue."""
        record, scripts = self._context.sweep_record, {peer.script for peer in peers.values()}
        with contextlib.suppress(files.DamagedRecord, FileNotFoundError):
            numbers = (each for each in record.numbers("batches") if record.script_file(each) in scripts)
            ours = {
                record.script_file(batch.number)
                for batch in map(record.read_batch, numbers)
                if (batch.plan, batch.queue) == (self._queue.plan, self._queue.group)
            }
            return [job_id for job_id, peer in peers.items() if peer.script in ours]
        return []


def _has_got_under_way(writer: StatusWriter) -> bool:
    return writer.status.state == "completed" or any(last.steps for last in writer.attempts[-1:])
