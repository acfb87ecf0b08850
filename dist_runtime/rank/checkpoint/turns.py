"""Where a loop's iteration ends, if several Checkpointers take turns in it. It does no I/O.

A save between the turns would catch one model a step ahead of another. All ranks make the same calls, so all
come to the same answer.
"""

from collections.abc import Hashable

_LONGEST_ITERATION = 16  # in calls


class Turns:
    """Follows the order of `step()` calls, such as critic, critic, generator, and tells when it repeats."""

    def __init__(self) -> None:
        self.calls = 0
        self._order: dict[Hashable, int] = {}  # by first call
        self._caller: Hashable = None
        self._turn_began = 0
        self._closing_turn: tuple[Hashable, int] | None = None  # its caller and its length
        self._repeated_at = -_LONGEST_ITERATION
        self._first_ends_at = 0
        self._waited = 0

    def expect(self, callers: int) -> None:
        """Note that this many have begun side by side, so that the first iteration has a call of each."""
        self._first_ends_at = self.calls + callers

    def note(self, caller: Hashable) -> None:
        """Count a call."""
        if caller is not self._caller:
            if self._order.setdefault(caller, len(self._order)) < self._order.get(self._caller, 0):
                self._closing_turn, self._repeated_at = self._turn, self.calls
            self._caller, self._turn_began = caller, self.calls
        self.calls += 1

    def may_save(self) -> bool:
        """Whether the last call ended an iteration. It says yes within a fixed number of calls."""
        take_turns = self.calls - self._repeated_at < _LONGEST_ITERATION
        is_midway = self.calls < self._first_ends_at or (take_turns and self._turn != self._closing_turn)
        self._waited = self._waited + 1 if is_midway and self._waited < _LONGEST_ITERATION else 0
        return not self._waited

    @property
    def _turn(self) -> tuple[Hashable, int]:
        return self._caller, self.calls - self._turn_began
