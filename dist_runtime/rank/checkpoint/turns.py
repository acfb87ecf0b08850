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
        self._expected = self._expected_at = 0
        self._called: set[Hashable] = set()  # since then
        self._waited = 0

    def expect(self, callers: int) -> None:
        """Note that this many have begun side by side, so that the first iteration has a call of each."""
        self._expected, self._expected_at, self._called = callers, self.calls, set()
        self._caller = None

    def note(self, caller: Hashable) -> None:
        """Count a call."""
        if caller is not self._caller:
            if self._order.setdefault(caller, len(self._order)) < self._order.get(self._caller, 0):
                self._closing_turn, self._repeated_at = self._turn, self.calls
            self._caller, self._turn_began = caller, self.calls
            self._called.add(caller)
        self.calls += 1

    def may_save(self, is_stopping: bool) -> bool:
        """Whether the last call ended an iteration. It says yes within a fixed number of calls."""
        take_turns = self.calls - self._repeated_at < _LONGEST_ITERATION
        is_midway = self._turn != self._closing_turn if take_turns else self._is_in_first(is_stopping)
        self._waited = self._waited + 1 if is_midway and self._waited < _LONGEST_ITERATION else 0
        return not self._waited

    @property
    def may_be_in_first(self) -> bool:
        """Whether several callers have begun, and it is too early to tell that only one of them steps."""
        return self._is_in_first(is_stopping=True)

    def _is_in_first(self, is_stopping: bool) -> bool:
        """Whether this may be the first iteration of several callers, whose end shows only as it repeats."""
        calls = self.calls - self._expected_at
        if self._expected < 2 or calls >= _LONGEST_ITERATION:
            return False
        # Some that have begun never step. Only a stop waits long for them, since no later save mends it.
        return is_stopping or len(self._called) > 1 or calls < self._expected

    @property
    def _turn(self) -> tuple[Hashable, int]:
        return self._caller, self.calls - self._turn_began
