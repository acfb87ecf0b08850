"""Which run goes into which of a job's slots."""

import math
import statistics
import time
from collections.abc import Mapping

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import crowding
from dist_runtime.node.leader.backlog import Backlog
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.scheduler.interface import JobView

_WORTH_A_START_S = 60  # for a run that goes on from its checkpoint
_ASK_EVERY_S = 60  # for the time limit, until SLURM has answered

Placed = Mapping[int, StatusWriter]  # by slot


class Dispatcher:
    """Fills free slots from the backlog, until the job's time is nearly up. It may block on both."""

    def __init__(self, context: JobContext, backlog: Backlog) -> None:
        self._context, self._backlog, self._slots = context, backlog, context.batch.slots
        self._retired: set[int] = set()
        self._started: set[StatusWriter] = set()  # and restarted at once, however late it is
        self._has_assigned = False
        self._view, self._asked_at = JobView("unknown"), -math.inf
        self._lengths_s: list[float] = []  # of the attempts that have completed, as far as a start is worth

    def assign(self, busy: Placed) -> Placed:
        """The runs to start now."""
        placed, is_first = dict(busy), not self._has_assigned
        may_start = is_first or self._has_time()
        may_claim = may_start
        # First the slots whose runs are to restart, since their snapshots are there.
        left = set(map(self._last_slot, self._backlog.writers))
        for slot in sorted(range(self._slots.count), key=lambda slot: slot not in left):
            if slot in placed or slot in self._retired or self._is_kept_free(slot, placed):
                continue
            writer = self._held(slot, placed, may_start, needing_room=False)
            while writer is None and may_claim:
                may_claim = self._backlog.claim(is_idle=not placed) is not None
                writer = self._held(slot, placed, may_start, needing_room=False)
            # A run that needs room comes last, so that no slot stands empty while others could use it.
            if writer := writer or self._held(slot, placed, may_start, needing_room=True):
                placed[slot] = writer
                if writer not in self._started:
                    writer.starts_late = not is_first
                    self._started.add(writer)
        self._has_assigned |= bool(placed)
        return {slot: writer for slot, writer in placed.items() if slot not in busy}

    def note_end(self, slot: int, writer: StatusWriter, *, is_slot_sound: bool) -> None:
        """Learn from an attempt that has ended."""
        last = writer.attempts[-1]
        if last.ended_by == "completed" and last.ended is not None:
            length_s = last.ended - last.started
            self._lengths_s.append(min(length_s, _WORTH_A_START_S) if last.can_resume else length_s)
        if not is_slot_sound:
            self._retired.update(self._slots.on_gpus_of(slot))
        if self._slots.count > 1 and (not is_slot_sound or crowding.ran_short_of(last)):
            self._started.discard(writer)  # it may wait for hours, and then starts like any other

    def reset(self) -> None:
        """Try every slot again, as a job does that has started anew."""
        self._retired.clear()
        self._has_assigned = False

    def _held(self, slot: int, placed: Placed, may_start: bool, *, needing_room: bool) -> StatusWriter | None:
        for writer in sorted(self._backlog.writers, key=lambda each: self._last_slot(each) != slot):
            if writer in placed.values() or not (may_start or writer in self._started):
                continue
            room = self._room(slot, writer)
            if bool(room) != needing_room or not room.isdisjoint(placed):
                continue
            if writer.settle():
                return writer
            self._backlog.remove(writer)
        return None

    def _last_slot(self, writer: StatusWriter) -> int | None:
        """Where the run's snapshots are, if it has had an attempt in this life of the job."""
        return writer.attempts[-1].slot if writer in self._started and writer.attempts else None

    def _is_kept_free(self, slot: int, placed: Placed) -> bool:
        return any(slot in self._room(other, writer) for other, writer in placed.items())

    def _room(self, slot: int, writer: StatusWriter) -> set[int]:
        """The other slots that must stay empty while this run is in that one."""
        wanted = crowding.needs_to_itself(writer.attempts)
        if wanted is None:
            return set()
        return set(range(self._slots.count) if wanted == "job" else self._slots.on_gpus_of(slot)) - {slot}

    def _has_time(self) -> bool:
        """Whether a run that starts now gets somewhere before the time limit's warning."""
        if self._context.queue is None:
            return True
        if self._view.phase == "unknown" and time.monotonic() - self._asked_at > _ASK_EVERY_S:
            self._asked_at, self._view = time.monotonic(), self._context.job.view()
        if self._view.deadline is None:
            return True
        needed_s = statistics.median(self._lengths_s[-100:] or [0])
        return time.time() + needed_s < self._view.deadline - self._context.batch.policy.signal_delay_s
