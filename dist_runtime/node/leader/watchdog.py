"""Telling a hang from a slow run, by the time since any rank passed a step boundary. It does no I/O."""

from collections.abc import Collection
from typing import Literal

from dist_runtime.protocol.node_messages import Heartbeat

LEAST_WARNING_S = 300
_TIMES_THE_LONGEST_STEP = 10


class Watchdog:
    """Times the silence since the last step of any rank."""

    def __init__(self, hang_timeout_s: float | None) -> None:
        self.silence_s = self._idle_s = 0.0
        self._timeout_s = hang_timeout_s
        self._beats = 0
        self._longest_s = 0.0
        self._has_warned = False

    def tick(self, elapsed_s: float, latest: Collection[Heartbeat]) -> Literal["warn", "hang"] | None:
        """Count time, given each task's latest heartbeat. Returns the alarm that is due, if any."""
        beats = sum(beat.steps_passed for beat in latest)
        if beats != self._beats:
            self._longest_s = max(self._longest_s, self.silence_s)
            self._beats, self.silence_s, self._idle_s, self._has_warned = beats, 0, 0, False
            return None
        # Start-up may take any time, but a rank that is stopped is neither starting up nor saving.
        is_stopped = any(beat.is_stopped for beat in latest)
        if not (beats or is_stopped):
            return None
        self.silence_s += elapsed_s
        if is_stopped or not any(beat.is_busy for beat in latest):
            self._idle_s += elapsed_s
        if self._timeout_s is not None and self._idle_s > self._timeout_s:
            return "hang"
        if self._has_warned or self.silence_s < max(
            LEAST_WARNING_S, _TIMES_THE_LONGEST_STEP * self._longest_s
        ):
            return None
        self._has_warned = True
        return "warn"
