"""One rank's place in Lightning's training data, and its random state.

Lightning keeps neither: it starts a plain loader from its first batch, and gives every rank the state of
rank 0's stateful one. As in `epochs()`, a loader with state jumps back, and any other is read up to there.
"""

from collections.abc import Callable
from typing import Any

import torch

from dist_runtime.protocol import progress
from dist_runtime.rank.checkpoint import loaders, randomness


class Feed:
    """Saves and restores this rank's place in a Trainer's loaders, and its random state."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_setup: dict[str, Any] | None = None  # the epoch and random state that made the loaders
        self._at_start: randomness.State = {}
        self._at_first_fetch: randomness.State | None = None
        self._is_first_iter = True

    def around_setup(self, set_up: Callable[[], None], saved: dict[str, Any] | None) -> None:
        """Have Lightning make the loaders if that is due. With `saved`, make them now as they last were."""
        loop, devices = self._trainer.fit_loop, [self._trainer.strategy.root_device]
        counts, fetcher = loop.epoch_progress.current, self._fetcher
        epoch = counts.completed
        if earlier := (saved or {}).get("at_setup"):
            loop._combined_loader, counts.completed = None, earlier["epoch"]
            randomness.apply(earlier["random"], devices)
        before = {"epoch": counts.completed, "random": randomness.capture(devices)}
        try:
            set_up()
        finally:
            counts.completed = epoch
        if self._fetcher is not fetcher:
            self._at_setup = before

    def note_new_loaders(self) -> None:
        """Note the random state, as Lightning is about to call `iter` on its loaders."""
        self._at_start, self._is_first_iter = self._random_state(), True

    def around_epoch_start(self, start: Callable[[Any], None], fetcher: Any) -> None:
        before, iterator = self._random_state(), fetcher.combined_loader._iterator
        start(fetcher)
        if fetcher.combined_loader._iterator is not iterator:
            self._at_start, self._is_first_iter = before, False
        self._at_first_fetch = self._random_state()  # a sampler draws its seed only then

    def capture(self) -> dict[str, Any]:
        can_jump = all(loaders.is_stateful(each) and _sharded_sampler(each) is None for each in self._loaders)
        return {
            "at_setup": self._at_setup,
            "at_start": self._at_start,
            "at_first_fetch": self._at_first_fetch,
            "is_first_iter": self._is_first_iter,
            "loaders": list(map(loaders.capture, self._loaders)) if can_jump else None,
            # Of a loader with no length, Lightning has read ahead.
            "ahead": getattr(self._fetcher, "batches", []),
            "fetched": self._fetcher.fetched,
            "validation_has_workers": any(_has_lasting_workers(each) for each in self._validation_loaders),
            "random": self._random_state(),
        }

    def apply(self, saved: dict[str, Any]) -> None:
        self._at_start, self._is_first_iter = saved["at_start"], saved["is_first_iter"]
        self._at_first_fetch = saved.get("at_first_fetch")
        with progress.own.busy():
            self._read_up_to(saved["fetched"]) if saved["loaders"] is None else self._jump(saved)
            if saved["validation_has_workers"]:
                self._start_validation_workers()
        self._fetcher.batches = saved["ahead"]
        self._set_random_state(saved["random"])

    def _jump(self, saved: dict[str, Any]) -> None:
        fetcher = self._fetcher
        for loader, state in zip(self._loaders, saved["loaders"], strict=True):
            loaders.apply(loader, state)
        fetcher.iterator = iter(fetcher.combined_loader)
        fetcher.reset()
        fetcher.fetched = saved["fetched"]

    def _read_up_to(self, fetched: int) -> None:
        fetcher = self._fetcher
        for loader in self._loaders:
            if self._is_first_iter and getattr(loader, "persistent_workers", False):
                loader._iterator = None  # only the iter() that starts the workers draws a seed for them
        self._set_random_state(self._at_start)
        iter(fetcher)
        if self._at_first_fetch is not None:
            self._set_random_state(self._at_first_fetch)
        # Lightning's fetcher for `training_step(dataloader_iter)` counts only what its wrapper reads.
        source = getattr(fetcher, "iterator_wrapper", fetcher)
        loaders.fast_forward(source, fetched, count=lambda: fetcher.fetched)

    def _start_validation_workers(self) -> None:
        """Start the persistent workers of the validation loaders.

        Left to the next validation, that would draw a seed which the unbroken run drew earlier.
        """
        trainer = self._trainer
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.training = True
        for loader in self._validation_loaders:
            if getattr(loader, "persistent_workers", False):
                iter(loader)

    @property
    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._trainer.fit_loop.epoch_loop.val_loop._combined_loader, "flattened", []))

    @property
    def _fetcher(self) -> Any:
        return self._trainer.fit_loop._data_fetcher

    @property
    def _loaders(self) -> list[Any]:
        return list(self._trainer.fit_loop._combined_loader.flattened)

    @property
    def _sources(self) -> tuple[list[torch.device], list[torch.Generator | randomness.Group]]:
        owners = [*self._loaders, *map(_sharded_sampler, self._loaders)]
        return [self._trainer.strategy.root_device], loaders.generators(*owners)

    def _random_state(self) -> randomness.State:
        return randomness.capture(*self._sources)

    def _set_random_state(self, state: randomness.State) -> None:
        randomness.apply(state, *self._sources)


def _sharded_sampler(loader: Any) -> Any:
    """The sampler that Lightning has wrapped in order to shard it, if any. The wrapper hides its state."""
    found = (getattr(getattr(part, "dataset", None), "_sampler", None) for part in loaders.parts(loader))
    return next((sampler for sampler in found if sampler is not None), None)


def _has_lasting_workers(loader: object) -> bool:
    return getattr(loader, "_iterator", None) is not None
