"""When the ranks save, and when they stop."""

import math
import time
from typing import Literal

from dist_runtime.rank import stopping

SHORTEST_S = 30
LONGEST_S = 1800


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


class SaveTrigger:
    """Decides at each step whether to save or stop. Creating one starts the handling of stop signals."""

    def __init__(self, every_steps: int | None, every_s: float | None, has_timer: bool) -> None:
        """Only one rank has the timer, and asks the others to save when it runs out."""
        self._every_steps, self._every_s, self._has_timer = every_steps, every_s, has_timer
        self._agreement = stopping.listen()
        self._due_at = self._due_step = math.inf

    def begin(self, step: int) -> None:
        self._count_from(step)
        self.set_timer()

    def boundary(self, step: int) -> Literal["stop", "save"] | None:
        """What is due now that this many steps are done. It is the same on every rank."""
        agreement = self._agreement
        if time.monotonic() >= self._due_at:
            self.set_timer()  # in case the ranks miss each other this time
            agreement.want_save()
        agreement.boundary()
        if agreement.must_stop:
            return "stop"
        if not (agreement.must_save or step >= self._due_step):
            return None
        agreement.must_save = False
        self._count_from(step)
        return "save"

    def hold_timer(self) -> None:
        self._due_at = math.inf

    def set_timer(self, stall_s: float = 0, total_s: float = 0, at_most_s: float = math.inf) -> None:
        """Start the wait for the next timed save, given the costs of the last."""
        if self._has_timer:
            wait_s = interval_s(self._every_steps, self._every_s, stall_s, total_s)
            self._due_at = time.monotonic() + min(wait_s, at_most_s)

    def _count_from(self, step: int) -> None:
        # Not a test for a multiple: a trainer with two optimizers counts two steps at a time.
        if self._every_steps:
            self._due_step = (step // self._every_steps + 1) * self._every_steps
