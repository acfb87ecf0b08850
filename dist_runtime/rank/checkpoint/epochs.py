"""Epoch loops that resume at the very batch, with the same random numbers.

A loader that has state jumps there. Any other is started as it was at the beginning of the epoch, and
read up to that batch; this also repeats the draws of its sampler and its workers.
"""

import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from dist_runtime.errors import CheckpointError
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import loaders, randomness

T = TypeVar("T")


class Epochs:
    """Where this rank is in the app's epoch loops.

    Args:
        keep_state: Called as a resumed epoch is yielded. What it returns is called before that epoch's first
            batch, to undo what the app has done again in between, such as setting a sum to 0.
    """

    def __init__(self, devices: Sequence[torch.device], keep_state: Callable[[], Callable[[], None]]) -> None:
        self._devices, self._keep_state = devices, keep_state
        self._loops_done = 0
        self._count = 0
        self._current: Batches[Any] | None = None
        self._saved: dict[str, Any] | None = None
        self._first_place: dict[str, Any] = {"loop": 0, "epoch": 0, "batches": 0}
        self._last_step: tuple[int, Batches[Any], int] | None = None

    @property
    def is_on_last_batch(self) -> bool:
        current = self._current
        return current is not None and current.epoch == self._count - 1 and current.is_at_end

    @property
    def current_epoch(self) -> int | None:
        return None if self._current is None else self._current.epoch

    def mark_step(self) -> None:
        if (current := self._current) is not None:
            self._last_step = self._loops_done, current, current.taken
            if current.is_watched:
                current.watch_for_look_ahead()

    def capture(self, is_unwinding: bool) -> dict[str, Any]:
        """The place in the loops, as plain data for a checkpoint."""
        if self._saved is not None:  # restored, and the loop has yet to get there
            return self._saved
        # To a generator, an exception looks like a `break`. But the rest of that loop is still to do.
        if is_unwinding and (self._current is None or self._current.is_left):
            if self._last_step is None:
                return self._first_place
            loop, batches, taken = self._last_step
            return {"loop": loop, **batches.capture_at(taken)}
        place = self._current.capture() if self._current is not None else {"epoch": 0, "batches": 0}
        return {"loop": self._loops_done, **place}

    def apply(self, saved: dict[str, Any], random_state: randomness.State | None) -> None:
        """Go on from a saved place.

        Without a random state the ranks have changed, and only the epoch's number still holds.
        """
        kept = {**saved, "random": random_state} if random_state else {**saved, "batches": 0, "loader": None}
        is_underway = saved["loop"] or saved["epoch"] or saved["batches"]
        self._saved, self._first_place = kept if is_underway else None, kept

    def run(
        self, loader: Iterable[T], count: int, at_end: Callable[[], None]
    ) -> Generator[tuple[int, "Batches[T]"], None, None]:
        """Yield each epoch that is left of a loop, with its batches.

        `at_end` is called while the place is still in this loop, so that a longer one goes on from there.
        """
        saved, first = self._saved, 0
        if saved is not None and saved["loop"] > self._loops_done:
            first = count
        elif saved is not None:
            first, self._saved = saved["epoch"], None
            self._prepare(loader, saved)
        self._count = count
        try:
            for epoch in range(first, count):
                for part in loaders.parts(loader):
                    if callable(getattr(part, "set_epoch", None)):
                        part.set_epoch(epoch)
                is_resumed = saved is not None and epoch == first and saved["batches"]
                self._current = Batches(loader, epoch, self._devices, saved if is_resumed else None)
                if is_resumed:
                    self._current.before_first_batch = self._keep_state()
                yield epoch, self._current
                self._current.leave()
            at_end()
        finally:
            self._current = None
            self._loops_done += 1

    def _prepare(self, loader: Iterable[Any], saved: dict[str, Any]) -> None:
        for each in (loader, *loaders.wrapped_by(loader)) if saved["epoch"] else ():
            if getattr(each, "persistent_workers", False) and not loaders.is_stateful(each):
                iter(each)  # only the first epoch's iter() draws a seed for persistent workers
        if saved.get("loader") is not None:
            loaders.apply(loader, saved["loader"], from_next_epoch=not saved["batches"])
        if saved.get("random") is not None:
            randomness.apply(saved["random"], self._devices)


class Batches(Generic[T]):
    """What is left of one epoch. Its `len()` is that of the whole epoch, in every attempt.

    Attributes:
        start: The number of the first batch that it yields, for `enumerate(batches, batches.start)`.
    """

    def __init__(
        self, loader: Iterable[T], epoch: int, devices: Sequence[torch.device], saved: dict[str, Any] | None
    ) -> None:
        self.epoch = epoch
        self._loader, self._devices, self._saved = loader, devices, saved
        self.taken = self.start = int(saved["batches"]) if saved else 0
        self.before_first_batch: Callable[[], None] = lambda: None
        self.is_watched = True
        self._taken_at_steps = [self.start]
        self._reader: int | None = None  # the thread that takes the batches
        self._at_start: randomness.State | None = None
        self.is_left = False

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    @property
    def is_at_end(self) -> bool:
        return self.is_left or self.taken == loaders.length(self._loader)

    def leave(self) -> None:
        """Note that the app has gone on to what follows this epoch."""
        self._saved, self.is_left = None, True

    def watch_for_look_ahead(self) -> None:
        """At an epoch's first steps, warn if the app has taken batches that it has not trained on yet.

        An accumulation takes as many for each step. A look-ahead takes more for the first than for the next.
        """
        self._taken_at_steps.append(self.taken)
        first, *later = (after - before for before, after in itertools.pairwise(self._taken_at_steps))
        takes_fewer = first > 1 and any(
            count == 0 or (count < first and not self.is_at_end) for count in later[-1:]
        )
        if takes_fewer or self._reader not in (None, threading.get_ident()):
            warnings.warn(
                "The loop takes batches from epochs() before it trains on them, and those would be skipped "
                "after an interruption. Put the prefetching around the loader that you pass to epochs(), in "
                "an object with __iter__, and not around the batches."
            )
        self.is_watched = len(later) < 2

    def capture(self) -> dict[str, Any]:
        if self._saved is not None:
            return self._saved
        loader = loaders.capture(self._loader)
        if self.is_left:
            return {"epoch": self.epoch + 1, "batches": 0, "loader": loader}
        return {"epoch": self.epoch, "batches": self.taken, "loader": loader, "at_start": self._at_start}

    def capture_at(self, taken: int) -> dict[str, Any]:
        """An earlier place in this epoch. The loader's own state has moved on, so it is read up to there."""
        loader = {**loaders.capture(self._loader), "state": None}
        return {"epoch": self.epoch, "batches": taken, "loader": loader, "at_start": self._at_start}

    def __iter__(self) -> Iterator[T]:
        if self._at_start is not None:
            raise CheckpointError("An epoch's batches can be gone through only once. Ask epochs() for more.")
        self._reader = threading.get_ident()
        try:
            for batch in self._start():
                self.taken += 1
                yield batch
        finally:
            self.is_left = True

    def _start(self) -> Iterator[T]:
        generators = loaders.generators(self._loader)
        saved, self._saved = self._saved, None
        if saved is None:
            self._at_start = randomness.capture(self._devices, generators)
            return _no_restart(iter(self._loader))
        self._at_start = saved["at_start"]
        randomness.apply(saved["at_start"], self._devices, generators)
        batches = _no_restart(iter(self._loader))
        if saved["loader"]["state"] is None or not loaders.is_stateful(self._loader):
            loaders.fast_forward(batches, self.start)
        self.before_first_batch()
        randomness.apply(
            {**saved["random"], "generators": saved["loader"]["generators"]}, self._devices, generators
        )
        return batches


def _no_restart(iterator: Iterator[T]) -> Iterator[T]:
    """Shields an iterator from further `iter()` calls, which rewind one that is its own loader."""
    end: Any = object()
    while (item := next(iterator, end)) is not end:
        yield item
