"""`Checkpointer`: when to save, and what a save means for the loop around it."""

import functools
import logging
import os
import sys
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from dist_runtime.errors import CheckpointError, Interrupted
from dist_runtime.protocol import progress
from dist_runtime.protocol.devices import usable_devices
from dist_runtime.rank import stopping, stores
from dist_runtime.rank.checkpoint import entries, loaders, randomness, saving, snapshot, writers
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.epochs import Batches, Epochs
from dist_runtime.rank.checkpoint.host_buffer import HostBuffer
from dist_runtime.rank.checkpoint.restoring import Restorer
from dist_runtime.rank.checkpoint.serialisation import serialise
from dist_runtime.rank.checkpoint.trigger import SaveTrigger, check_arguments
from dist_runtime.rank.runtime import init
from dist_runtime.system import memory

log = logging.getLogger(__name__)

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
        check_arguments(every_steps, every_s, keep)
        self._shared, self._own = entries.sort_entries(
            state, [per_rank] if isinstance(per_rank, str) else per_rank
        )
        self._keep, self._background = keep, background
        self._runtime = init()
        self._devices = usable_devices(self._runtime.devices, self._runtime.local_world_size)
        self._directory = CheckpointDirectory(
            self._runtime.output_dir / "checkpoints" if directory is None else Path(directory).absolute()
        )
        self._is_own_folder = directory is None
        self._collective = StoreCollective(*stores.of_this_run("checkpoints"))
        self._trigger = SaveTrigger(every_steps, every_s, self._collective.rank == 0)
        self._epochs = Epochs(self._runtime.devices)
        self._buffer = HostBuffer()
        self._steps = self._saves = 0
        self._token: str | None = None  # names this attempt's drafts, once the folder has been looked at
        self._error: Exception | None = None

    def restore(self) -> int:
        """Load the newest checkpoint, if there is one. Returns the number of steps done."""
        self._finish_writing()
        if self._is_own_folder and self._collective.rank == 0:  # in another's, a save may be under way
            self._directory.sweep_up()
        restored = Restorer(
            self._directory, self._shared, self._own, self._collective, self._devices
        ).restore()
        if restored is not None:
            self._steps = restored.step
            self._epochs.apply(restored.place, restored.random_state)
            if restored.random_state is not None:
                randomness.apply(restored.random_state, self._runtime.devices)
        self._begin(may_exist=True)
        return self._steps

    def epochs(self, loader: Iterable[T], n: int) -> Iterator[tuple[int, Batches[T]]]:
        """Yield each of `n` epochs that is not done, with what is left of its batches.

        It restores first, unless `restore()` has been called.
        """
        if isinstance(loader, Iterator) and not loaders.is_stateful(loader):
            raise TypeError("epochs() goes through the loader many times. Pass the loader, not an iterator.")
        if self._token is None:
            self.restore()
        return self._epochs.run(loader, n)

    def step(self) -> None:
        """Count one step as done, and save if that is due.

        Raises:
            Interrupted: The run must stop, and this step is saved.
            CheckpointError: This save has failed, or the one before it in the background.
        """
        if self._token is None:
            self._begin(may_exist=False)
        self._steps += 1
        self._epochs.mark_step()
        due = self._trigger.boundary(self._steps)
        if due == "stop":
            self._stop()
        elif due:
            self._save(is_periodic=True)

    def save(self) -> None:
        """Save now. Returns once the checkpoint is committed."""
        if stopping.was_answered():  # in a `finally`, on the way out from the stop's own save
            return
        if self._token is None:
            self._begin(may_exist=False)
        self._save(is_periodic=False)

    def _begin(self, may_exist: bool) -> None:
        def name_drafts(_: object) -> str:
            if not may_exist and self._directory.newest_first():
                raise CheckpointError(
                    "it holds checkpoints already. Call restore() first, to go on from them"
                )
            return uuid.uuid4().hex

        self._token = self._collective.together(
            f"Using {self._directory.path}", lambda: None, name_drafts, str
        )
        self._trigger.begin(self._steps)

    def _stop(self) -> None:
        try:
            self._finish_writing()
        except CheckpointError:
            log.warning("Trying once more, since the run is stopping")
        self._save(is_periodic=False)
        if not self._epochs.is_on_last_batch:  # else the run may yet finish
            stopping.answer(self._steps)
            raise Interrupted

    def _save(self, is_periodic: bool) -> None:
        asked = time.monotonic()
        self._finish_writing()
        for device in (device for device in self._runtime.devices if device.type == "cuda"):
            torch.cuda.synchronize(device)  # a collective that is stuck must not pass for a slow save
        started = time.monotonic()
        self._saves += 1
        self._trigger.hold_timer()
        with progress.own.busy():
            taken = self._take()
            in_background = is_periodic and self._may_copy(taken)
            taken = self._buffer.hold(taken) if in_background else taken
        if in_background:
            writers.start(
                functools.partial(self._write_in_background, taken, started, time.monotonic() - started)
            )
        else:
            self._write(taken, started, stall_s=None)
        progress.own.count_saving(time.monotonic() - asked)

    def _take(self) -> snapshot.Snapshot:
        taken = snapshot.take(
            self._steps, self._shared, self._own, self._collective.rank, self._collective.world_size
        )
        # The random state last, since asking a loader for its state can draw from it.
        loop = {
            "place": self._epochs.capture(is_unwinding=sys.exc_info()[1] is not None),
            "random": randomness.capture(self._runtime.devices),
        }
        gpus = sum(device.type == "cuda" for device in self._devices)
        return replace(taken, loop=serialise(loop), gpus_per_rank=gpus)

    def _may_copy(self, taken: snapshot.Snapshot) -> bool:
        if self._background is not None:
            return self._background
        # The node's other ranks are about to ask for as much, and the app should keep half of what is left.
        lacking = self._buffer.bytes_lacking(taken)
        return not lacking or 2 * lacking * self._runtime.local_world_size < memory.available_bytes()

    def _write_in_background(self, taken: snapshot.Snapshot, started: float, stall_s: float) -> None:
        try:
            self._write(taken, started, stall_s)
        except Exception as error:
            log.error("%s", error)  # now, for there may be no further save to raise it from
            self._error = error

    def _write(self, taken: snapshot.Snapshot, started: float, stall_s: float | None) -> None:
        try:
            saving.save(
                taken,
                self._directory,
                self._directory.draft(f"{self._token}-{self._saves}"),
                self._keep,
                self._collective,
            )
        finally:
            total_s = time.monotonic() - started
            self._trigger.set_timer(total_s if stall_s is None else stall_s, total_s)
        self._trigger.committed(taken.step, total_s)

    def _finish_writing(self) -> None:
        writers.wait_for_all()
        error, self._error = self._error, None
        if isinstance(error, CheckpointError):
            raise error
        if error is not None:
            raise CheckpointError(str(error)) from error
