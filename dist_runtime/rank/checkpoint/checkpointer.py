"""`Checkpointer`: saves and restores the state of an app's own training loop."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dist_runtime.compat import guards, internals
from dist_runtime.errors import CheckpointError
from dist_runtime.protocol.devices import usable_devices
from dist_runtime.rank import stopping
from dist_runtime.rank.checkpoint import entries, loaders, randomness, saving, snapshot
from dist_runtime.rank.checkpoint.epochs import Batches, Epochs
from dist_runtime.rank.checkpoint.host_buffer import HostBuffer
from dist_runtime.rank.checkpoint.manager import CheckpointManager, Save, SaveOptions
from dist_runtime.rank.checkpoint.restoring import Restorer
from dist_runtime.rank.checkpoint.serialisation import serialise
from dist_runtime.rank.runtime import init
from dist_runtime.system import memory

T = TypeVar("T")


class Checkpointer:
    """Saves a run's state as it trains and when it must stop, and restores it in the next attempt.

    Every rank makes one with the same arguments, and makes the same calls on it.

    Args:
        state: Modules, optimizers, and anything else with `state_dict()` and `load_state_dict()`, by name.
        every_steps: Save each time the steps done are a multiple of this.
        every_s: Save this long after the last save. With neither, the cost of a save sets the interval.
        keep: How many checkpoints to keep.
        directory: Where they are read and written. By default `checkpoints` in the run's folder.
        per_rank: The names of modules and optimizers that differ by rank, such as pipeline stages.
        background: Whether periodic saves are written while training goes on. By default, if memory allows.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        *,
        every_steps: int | None = None,
        every_s: float | None = None,
        keep: int = 2,
        directory: str | os.PathLike[str] | None = None,
        per_rank: Collection[str] = (),
        background: bool | None = None,
    ) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f'The state is a {type(state).__name__}. Pass a dict, like {{"model": model}}.')
        guards.check(internals.FILE_PREFIX)
        options = SaveOptions(every_steps, every_s, keep)
        self._shared, self._own = entries.sort_entries(
            state, [per_rank] if isinstance(per_rank, str) else per_rank
        )
        self._background = background
        self._runtime = init()
        self._devices = usable_devices(self._runtime.devices, self._runtime.local_world_size)
        path = self._runtime.output_dir / "checkpoints" if directory is None else Path(directory).absolute()
        self._is_own_folder = directory is None
        self._manager = CheckpointManager(
            options, path, self._prepare, self._runtime.devices, may_be_foreign=not self._is_own_folder
        )
        self._epochs = Epochs(self._runtime.devices)
        self._buffer = HostBuffer()
        self._steps = 0
        self._has_begun = False

    def restore(self) -> int:
        """Load the newest checkpoint, if there is one. Returns the number of steps done."""
        directory, collective = self._manager.directory, self._manager.collective
        self._manager.await_writes()
        if self._is_own_folder and collective.rank == 0:  # in another's, a save may be under way
            directory.sweep_up()
        restored = Restorer(directory, self._shared, self._own, collective, self._devices).restore()
        if restored is not None:
            self._steps = restored.step
            self._epochs.apply(restored.place, restored.random_state)
            if restored.random_state is not None:
                randomness.apply(restored.random_state, self._runtime.devices)
        self._manager.begin(self._steps, check=lambda _: None)
        self._has_begun = True
        return self._steps

    def epochs(self, loader: Iterable[T], n: int) -> Iterator[tuple[int, Batches[T]]]:
        """Yield each of `n` epochs that is not done, with what is left of its batches.

        It restores first, unless `restore()` has been called.
        """
        if isinstance(loader, Iterator) and not loaders.is_stateful(loader):
            raise TypeError("epochs() goes through the loader many times. Pass the loader, not an iterator.")
        if not self._has_begun:
            self.restore()
        return self._epochs.run(loader, n)

    def step(self) -> None:
        """Count one step as done, and save if that is due.

        Raises:
            Interrupted: The run must stop, and this step is saved.
            CheckpointError: This save has failed, or the one before it in the background.
        """
        if not self._has_begun:
            self._begin_afresh()
        self._steps += 1
        self._epochs.mark_step()
        # On its last batch, the run may yet finish.
        if self._manager.step(self._steps) and not self._epochs.is_on_last_batch:
            self._manager.stop(self._steps)

    def save(self) -> None:
        """Save now. Returns once the checkpoint is committed."""
        if stopping.was_answered():  # in a `finally`, on the way out from the stop's own save
            return
        if not self._has_begun:
            self._begin_afresh()
        self._manager.save(self._steps)

    def _begin_afresh(self) -> None:
        def refuse_checkpoints(_: object) -> None:
            if self._manager.directory.newest_first():
                raise CheckpointError(
                    "it holds checkpoints already. Call restore() first, to go on from them"
                )

        self._manager.begin(self._steps, refuse_checkpoints)
        self._has_begun = True

    def _prepare(self, may_use_background: bool) -> Save:
        rank, world_size = self._manager.collective.rank, self._manager.collective.world_size
        taken = snapshot.take(self._shared, self._own, rank, world_size)
        # The random state last, since asking a loader for its state can draw from it.
        loop = {
            "place": self._epochs.capture(is_unwinding=sys.exc_info()[1] is not None),
            "random": randomness.capture(self._runtime.devices),
        }
        gpus = sum(device.type == "cuda" for device in self._devices)
        taken = replace(taken, loop=serialise(loop), gpus_per_rank=gpus)
        in_background = may_use_background and self._may_copy(taken)
        if in_background:
            taken = self._buffer.hold(taken)
        return Save(
            write=lambda draft: saving.write_share(taken, draft, rank),
            complete=lambda draft, digests: saving.complete(taken, draft, digests),
            in_background=in_background,
        )

    def _may_copy(self, taken: snapshot.Snapshot) -> bool:
        if self._background is not None:
            return self._background
        # The node's other ranks are about to ask for as much, and the app should keep half of what is left.
        lacking = self._buffer.bytes_lacking(taken)
        return not lacking or 2 * lacking * self._runtime.local_world_size < memory.available_bytes()
