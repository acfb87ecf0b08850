"""When the ranks save and when they stop, whoever then does the saving."""

import logging
import math
import time
from typing import Literal

from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Listening, Saved
from dist_runtime.rank import link, stopping
from dist_runtime.rank.checkpoint import schedule

log = logging.getLogger(__name__)


def check_arguments(every_steps: int | None, every_s: float | None, keep: int) -> None:
    for name, count in (("every_steps", 1 if every_steps is None else every_steps), ("keep", keep)):
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a whole number of 1 or more, not {count!r}.")
    if every_s is not None and not every_s > 0:
        raise ValueError(f"every_s must be a positive number of seconds, not {every_s!r}.")


class SaveTrigger:
    """From the moment that one exists, notices are ours to answer and the run counts as resumable."""

    def __init__(
        self, every_steps: int | None, every_s: float | None, is_main: bool, earlier_steps: int = 0
    ) -> None:
        self._earlier_steps = earlier_steps  # of the run's other trainings; the supervisor is told the sum
        self._every_steps, self._every_s, self._is_main = every_steps, every_s, is_main
        self._agreement = stopping.listen()
        self._due_at = self._due_step = math.inf
        self._has_warned = False
        if supervisor := link.current():
            supervisor.send(Listening(can_resume=True))

    def begin(self, step: int) -> None:
        progress.own.resume_at(self._earlier_steps + step)
        self._count_from(step)
        self.set_timer()

    def boundary(self, step: int) -> Literal["stop", "save"] | None:
        """What is due now that this many steps are done. It is the same on every rank."""
        agreement = self._agreement
        progress.own.beat(self._earlier_steps + step)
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

    def set_timer(self, stall_s: float = 0, total_s: float = 0) -> None:
        """Given how long the last save held training up, and how long it took in all."""
        if self._is_main:
            interval_s = schedule.interval_s(self._every_steps, self._every_s, stall_s, total_s)
            self._due_at = time.monotonic() + interval_s

    def committed(self, step: int, total_s: float) -> None:
        supervisor = link.current()
        if supervisor is None or not self._is_main:
            return
        supervisor.send(Saved(self._earlier_steps + step))
        if total_s > supervisor.assignment.notice_s and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A save takes %.1f s, but the time limit gives only %d s of notice, so the last steps "
                "would be lost. Raise hydra.launcher.signal_delay_s, and timeout_min to at least twice that.",
                *(total_s, supervisor.assignment.notice_s),
            )

    def _count_from(self, step: int) -> None:
        # Not a test for a multiple: a trainer with two optimizers counts two steps at a time.
        if self._every_steps:
            self._due_step = (step // self._every_steps + 1) * self._every_steps
