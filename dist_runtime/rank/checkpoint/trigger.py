"""When the ranks save, and when they stop."""

import math
import statistics
import time
from collections import deque
from typing import Literal

from dist_runtime.rank import stopping

SHORTEST_S = 30
LONGEST_S = 1800
FIRST_SNAPSHOT_S = 1.0

_SHORTEST_CALM_S = 60

SnapshotOutcome = Literal["kept", "reserved", "not kept"]


def interval_s(
    every_steps: int | None, every_s: float | None, stall_s: float = 0, total_s: float = 0
) -> float:
    """The time to the next timed save, given what the last save cost training and how long it took in all.

    Left to us, saving stalls training for about 1% of the time and keeps the disk busy for 10%. Past half
    an hour, the work at risk matters more than that.
    """
    if every_s is not None:
        return every_s
    if every_steps is not None:
        return math.inf
    return max(SHORTEST_S, min(LONGEST_S, max(100 * stall_s, 10 * total_s)), 2 * total_s)


def snapshot_interval_s(stall_s: float, calm_s: float) -> float:
    """The time to the next snapshot, given one's stall and how long the run has gone without a crash.

    That is Young's interval, if the next crash is as far off. Snapshots take at most 1% of the time.
    """
    return max(100 * stall_s, math.sqrt(2 * stall_s * max(calm_s, _SHORTEST_CALM_S)))


class SaveTrigger:
    """Decides at each step whether to save or stop. Creating one starts the handling of stop signals."""

    def __init__(self, every_steps: int | None, every_s: float | None, has_timer: bool) -> None:
        """Only one rank has the timer, and asks the others to save when it runs out."""
        self._every_steps, self._every_s, self._has_timer = every_steps, every_s, has_timer
        self._agreement = stopping.listen()
        self._due_at = self._due_step = self._snapshot_at = self._snapshot_after_s = math.inf
        self._stalls_s: deque[float] = deque(maxlen=5)
        self._born = time.monotonic()
        self._held_s: float | None = None  # the agreement's count, since we have asked for a snapshot

    def begin(self, step: int, *, with_snapshots: bool) -> None:
        self._snapshot_after_s = FIRST_SNAPSHOT_S if with_snapshots else math.inf
        self._count_from(step)
        self.set_timer()

    def boundary(self, step: int) -> Literal["stop", "save", "snapshot"] | None:
        """What is due now that this many steps are done. It is the same on every rank."""
        agreement = self._agreement
        if (now := time.monotonic()) >= self._due_at:
            self.set_timer()  # in case the ranks miss each other this time
            agreement.want_save()
        elif now >= self._snapshot_at:
            self._ask_for_snapshot(now)
        agreement.boundary()
        if agreement.must_stop:
            return "stop"
        if agreement.must_save or step >= self._due_step:
            agreement.must_save = agreement.must_snapshot = False
            self._count_from(step)
            return "save"
        if agreement.must_snapshot:
            agreement.must_snapshot = False
            return "snapshot"
        return None

    def hold_timer(self) -> None:
        """Ask for nothing while a save is under way."""
        self._due_at = self._snapshot_at = math.inf
        self._held_s = None
        self._agreement.want_snapshot(False)

    def note_snapshot(self, outcome: SnapshotOutcome, stall_s: float) -> None:
        """Start the wait for the next snapshot."""
        stall_s += self._take_held_s()
        if outcome == "kept":
            self._stalls_s.append(stall_s)
            calm_s = time.monotonic() - self._born
            self._snapshot_after_s = snapshot_interval_s(statistics.median_low(self._stalls_s), calm_s)
        elif outcome == "not kept":
            self._snapshot_after_s = max(SHORTEST_S, 1000 * stall_s)
        if self._has_timer:
            self._snapshot_at = time.monotonic() + (0 if outcome == "reserved" else self._snapshot_after_s)

    def set_timer(self, stall_s: float = 0, total_s: float = 0, at_most_s: float = math.inf) -> None:
        """Start the wait for the next timed save, given the costs of the last."""
        if self._has_timer:
            wait_s = interval_s(self._every_steps, self._every_s, stall_s, total_s)
            self._due_at = time.monotonic() + min(wait_s, at_most_s)
            self._snapshot_at = time.monotonic() + self._snapshot_after_s

    def _ask_for_snapshot(self, now: float) -> None:
        if self._held_s is not None:  # the last came to nothing, and waiting for it counts as a stall
            self._snapshot_after_s = max(SHORTEST_S, 100 * self._take_held_s())
            self._snapshot_at = now + self._snapshot_after_s
        else:
            self._snapshot_at, self._held_s = now + SHORTEST_S, self._agreement.held_s
            self._agreement.want_snapshot()

    def _take_held_s(self) -> float:
        before, self._held_s = self._held_s, None
        return 0 if before is None else self._agreement.held_s - before

    def _count_from(self, step: int) -> None:
        # Not a test for a multiple: a trainer with two optimizers counts two steps at a time.
        if self._every_steps:
            self._due_step = (step // self._every_steps + 1) * self._every_steps
