"""Agreeing on a step boundary without a collective.

Usually a boundary only bumps a counter. When any rank wants to stop or save, it opens a round:

1. A thread in every rank reports how many boundaries the rank has passed, and holds it at the next one.
2. The last to report sets the target: the highest count plus one, which no rank has passed.
3. Ranks run on to the target and wait there. The last to arrive settles the round as a stop, a save or a
snapshot.

Every wait is bounded. A rank that runs out of patience settles the round as missed, and all go on. One
compare-and-set settles a round, so the ranks cannot see different outcomes.
"""

import contextlib
import functools
import logging
import threading
import time
from datetime import timedelta

import torch.distributed as dist

from dist_runtime.compat import torch_versions
from dist_runtime.rank import stores
from dist_runtime.system import processes

log = logging.getLogger(__name__)

_STOP, _SAVE, _SNAPSHOT, _NOTHING, _MISSED, _ENDED = "stop", "save", "snapshot", "nothing", "missed", "ended"
_FOREVER = timedelta(days=20)  # the longest that torch's milliseconds hold


class UnequalCalls(RuntimeError):
    """The ranks pass no common step boundary."""


class Agreement:
    """One rank's part in agreeing on the step at which all save or stop."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, patience_s: float = 10) -> None:
        self.calls = 0
        self.must_stop = False
        self.must_save = self.must_snapshot = False
        self.held_s = 0.0  # how long rounds have held this rank up
        self._store, self._rank, self._world_size = store, rank, world_size
        self._patience_s, self._born = patience_s, time.monotonic()
        self._wants_stop = self._wants_save = self._wants_snapshot = self._needs_attention = False
        self._changed = threading.Condition()
        self._round = 0
        self._absent: dict[int, int | None] = {}
        self._target: int | None = None
        self._is_underway = self._is_held = self._is_over = False
        # A connection of its own, because a waiting client blocks all other use of it.
        follow = functools.partial(self._follow_rounds, torch_versions.clone(store))
        self._thread = processes.start_thread(follow, "dist-runtime-agreement")

    def boundary(self) -> None:
        """Pass a step boundary. The `must_` attributes are then the same on every rank."""
        # The thread raises the flag and then reads the count, so one of us sees the other's write.
        self.calls += 1
        if self._needs_attention:
            with contextlib.suppress(dist.DistError):  # the store goes with rank 0, whose app has ended
                self._attend()

    def want_stop(self) -> None:
        """Ask for a stop.

        The round opens at the next boundary, or with `propose`. Safe in a signal handler.
        """
        self._wants_stop = self._needs_attention = True

    def want_save(self) -> None:
        """Ask for a save. The round opens at the next boundary."""
        self._wants_save = self._needs_attention = True

    def want_snapshot(self, wants: bool = True) -> None:
        """Ask for a snapshot, or take that back. Any rank's stop or save comes before it."""
        self._wants_snapshot = wants
        if wants:
            self._needs_attention = True

    def propose(self) -> None:
        """Open a round now, from any thread."""
        if self._wants_stop:
            self._store.set("stop", "")
        elif self._wants_snapshot and not self._wants_save:
            self._store.set(f"{self._round}/{_SNAPSHOT}", "")
        self._store.set(f"{self._round}/open", "")

    def close(self) -> None:
        """Tell the other ranks not to wait for this one, which will pass no more boundaries."""
        with contextlib.suppress(dist.DistError):
            self._store.set("ended", "")
            current = self._round
            for number in (current, current + 1):  # our thread may be a round behind the others'
                self._settle(number, _ENDED)
                self._store.set(f"{number}/open", "")
        self._thread.join(5)

    def _attend(self) -> None:
        with self._changed:
            number = self._round
            has_wish = self._wants_stop or self._wants_save or self._wants_snapshot
            if self._is_over or not (self._is_underway or has_wish):
                return
            self._is_held, since = True, time.monotonic()
        try:
            if not self._is_underway:
                self.propose()
            self._hold(number)
        finally:
            self._is_held = False
            self.held_s += time.monotonic() - since

    def _hold(self, number: int) -> None:
        if not self._await(number, self._patience(), or_target=True):
            self._miss(number)
            return
        with self._changed:
            if self._round != number:
                return
            is_short = self._target is not None and self.calls < self._target
            self._is_held = not is_short
        if is_short:
            self._store.add(f"{number}/moves", 1)
            return
        if self._wants_stop:  # it may have come since another wish opened the round
            self._store.set("stop", "")
        elif self._wants_save or self._wants_snapshot:
            self._store.set(f"{number}/{_SAVE if self._wants_save else _SNAPSHOT}", "")
        if stores.arrive(self._store, f"{number}/arrivals", self._rank, self._world_size):
            wishes = {_STOP: "stop", _SAVE: f"{number}/{_SAVE}", _SNAPSHOT: f"{number}/{_SNAPSHOT}"}
            self._settle(
                number, next((wish for wish, key in wishes.items() if self._store.check([key])), _NOTHING)
            )
        moves = 0
        while not self._await(number, self._patience()):
            before, moves = moves, self._store.add(f"{number}/moves", 0)
            if moves == before:  # no straggler is getting any closer
                self._miss(number)
                return

    def _await(self, number: int, timeout_s: float | None, or_target: bool = False) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self._round != number or (or_target and self._target is not None), timeout_s
            )

    def _patience(self) -> float:
        return max(
            self._patience_s, 3 * (time.monotonic() - self._born) / self.calls if self.calls > 1 else 0
        )

    def _miss(self, number: int) -> None:
        outcome = self._settle(number, _MISSED)
        self._await(number, None)
        if outcome != _MISSED:
            return
        # A rank that passes no boundary may be in a long evaluation. One that does is counting differently.
        before, self._absent = self._absent, self._absentees(number)
        is_unequal = any(
            count is None or count != before[rank] for rank, count in self._absent.items() if rank in before
        )
        if is_unequal and self._store.check(["stop"]):
            raise UnequalCalls(self._explain())
        if self._store.check(["stop"]) or not self._store.check([f"{number}/{_SNAPSHOT}"]):
            log.warning("%s Going on for now.", self._explain())

    def _settle(self, number: int, outcome: str) -> str:
        settled = self._store.compare_set(f"{number}/outcome", "", outcome).decode()
        self._store.compare_set(f"{number}/target", "", "0")  # wakes the threads if there is none yet
        return settled

    def _absentees(self, number: int) -> dict[int, int | None]:
        """The ranks that we waited for, and how many calls each had made."""
        counts = dict(stores.read_all(self._store, f"{number}/counts", tuple[int, int]))
        arrived = {self._rank, *stores.read_all(self._store, f"{number}/arrivals", int)}
        present = arrived if len(counts) == self._world_size else counts.keys()
        return {rank: counts.get(rank) for rank in range(self._world_size) if rank not in present}

    def _explain(self) -> str:
        others = ", ".join(
            f"rank {rank} had made {count or 'none'}" for rank, count in list(self._absent.items())[:8]
        )
        return (
            f"The ranks reach no common step: rank {self._rank} waited at its call {self.calls} of "
            f"should_stop() or Checkpointer.step(), while {others}. "
            "Every rank must call it equally often, once per step."
        )

    def _follow_rounds(self, store: dist.Store) -> None:
        while not self._is_over:
            try:
                outcome = self._take_part(store, self._round)
            except dist.DistError:
                outcome = _ENDED
            with self._changed:
                self.must_stop = outcome == _STOP
                self.must_save |= outcome == _SAVE
                self.must_snapshot |= outcome == _SNAPSHOT
                self._is_over = outcome in (_STOP, _ENDED)
                # Released before it wakes, since the next round must count this boundary as passed.
                self._is_held = self._is_underway = self._needs_attention = False
                self._wants_save = self._wants_snapshot = False
                if self._wants_stop and not self._is_over:
                    self._needs_attention = True
                self._round, self._target = self._round + 1, None
                self._changed.notify_all()

    def _take_part(self, store: dist.Store, number: int) -> str:
        _wait(store, f"{number}/open")
        if store.check(["ended"]):
            return _ENDED
        with self._changed:
            self._is_underway = self._needs_attention = True
            passed = self.calls - self._is_held
        if stores.arrive(store, f"{number}/counts", (self._rank, passed), self._world_size):
            highest = max(count for _, count in stores.read_all(store, f"{number}/counts", tuple[int, int]))
            store.compare_set(f"{number}/target", "", str(highest + 1))
        if target := int(_wait(store, f"{number}/target")):
            with self._changed:
                self._target = target
                self._changed.notify_all()
        return _wait(store, f"{number}/outcome")


def _wait(store: dist.Store, key: str) -> str:
    while True:
        with contextlib.suppress(dist.DistStoreError):  # a timeout; a lost store is a DistNetworkError
            store.wait([key], _FOREVER)
            return store.get(key).decode()
