"""A `Checkpointer`'s state as its manager sees it: something to save, and to compare."""

import sys
import time
from dataclasses import replace
from typing import NamedTuple

from torch.utils.data import DataLoader

from dist_runtime.protocol import progress
from dist_runtime.protocol.devices import usable_devices
from dist_runtime.rank.checkpoint import (
    hidden,
    optimizers,
    plain,
    randomness,
    replicas,
    saving,
    snapshot,
    tracing,
)
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.drafts import Save
from dist_runtime.rank.checkpoint.entries import Entries
from dist_runtime.rank.checkpoint.epochs import Epochs
from dist_runtime.rank.checkpoint.host_buffer import HostBuffer, needs_of
from dist_runtime.rank.checkpoint.hyperparameters import Hyperparameters, is_scheduler
from dist_runtime.rank.checkpoint.serialisation import serialise
from dist_runtime.rank.checkpoint.shared import Parts
from dist_runtime.rank.checkpoint.structure import Structure
from dist_runtime.rank.runtime import Runtime
from dist_runtime.system import memory


class Compared(NamedTuple):
    """The modules and optimizers, once the ranks know which of them differ."""

    parts: dict[str, Parts]
    differing: list[str]
    changes: object  # of their structure, since they were built


class LoopState:
    """The app's entries, the place in its loops, and all else that a resumed loop needs.

    Attributes:
        structure: The entries' shapes, from the moment that the Checkpointer begins.
        hyperparameters: The entries' settings, from that moment too.
    """

    def __init__(self, entries: Entries, runtime: Runtime, background: bool | None) -> None:
        self.entries, self._runtime, self._background = entries, runtime, background
        self.devices = usable_devices(runtime.devices, runtime.local_world_size)
        self.epochs = Epochs(runtime.devices, entries.keep_light_state)
        self.own_devices = runtime.devices
        self.structure: Structure
        self.hyperparameters: Hyperparameters
        self.is_saved_by_hand = self._may_be_trained = False
        self._buffer = HostBuffer()
        self._skippable: set[str] = set()
        hidden.watch(runtime.world_size)

    def note_as_built(self, *, may_be_trained: bool) -> None:
        """Note the entries' shapes and settings, before any checkpoint is loaded."""
        self._may_be_trained = may_be_trained
        own = self.entries.own
        schedulers = {name: each.value for name, each in own.items() if is_scheduler(each.value)}
        others = {
            name: each.value if plain.is_plain(each.value) else each.capture()
            for name, each in own.items()
            if not (name in schedulers or each.has_weights or isinstance(each.value, DataLoader))
        }
        others |= {name: dict(each.module.named_buffers()) for name, each in self.entries.modules.items()}
        randomness.warn_of_cudnn_dropout(self.entries.submodules().values())
        optimizers.warn_of_inner_ones(self.entries.optimizers)
        self.structure = Structure(self.entries)
        self.hyperparameters = Hyperparameters(self.entries.optimizers, schedulers, others)

    def prepare(self, collective: StoreCollective, may_use_background: bool, has_random_state: bool) -> Save:
        taken = self.take(self.compare(collective), has_random_state)
        return self.save_of(taken, collective, may_use_background)

    def compare(self, collective: StoreCollective, *, skip_differing: bool = False) -> Compared:
        """The part of a save that all ranks call together.

        With `skip_differing`, an entry that differed last time is not read, and counts as differing still.
        """
        with progress.own.busy():
            changes = self.structure.capture()
            parts = {name: entry.split() for name, entry in self.entries.shared().items()}
        differing = _find_differing(parts, self._skippable if skip_differing else set(), collective)
        # Of one with DTensors that differs, no copy is saved that another number of ranks could load.
        self._skippable = {
            name for name, each in parts.items() if name in differing and not each.has_dtensors
        }
        return Compared(parts, differing, changes)

    def take(self, compared: Compared, has_random_state: bool) -> snapshot.Snapshot:
        """This rank's share of the state, still in its live tensors."""
        with progress.own.busy():
            return self._take(*compared, has_random_state)

    def save_of(
        self, taken: snapshot.Snapshot, collective: StoreCollective, may_use_background: bool
    ) -> Save:
        with progress.own.busy():
            in_background = may_use_background and self._may_copy(taken)
            held = self._buffer.hold(taken) if in_background else taken
        return saving.save_of(held, collective, in_background=in_background)

    def observe(self) -> tracing.Observation:
        state: dict[str, object] = {}
        for name, entry in self.entries.shared().items():
            state[name] = entry.comparable()
        for name, own in self.entries.own.items():
            if plain.is_plain(own.value):
                state[name] = own.value
            elif not isinstance(own.value, DataLoader):  # asking for its state can change it
                state[name] = own.capture()
        return tracing.Observation(state, self.epochs.current_epoch)

    def _take(
        self, parts: dict[str, Parts], differing: list[str], changes: object, has_random_state: bool
    ) -> snapshot.Snapshot:
        runtime = self._runtime
        taken = snapshot.take(self.entries, parts, differing, runtime.rank, runtime.world_size)
        extras = {**taken.extras, "structure": changes, "hidden": hidden.capture(self.entries)}
        extras["hyperparameters"] = self.hyperparameters.values
        # The random state last, since asking a loader for its state can draw from it.
        loop = {
            "place": self.epochs.capture(is_unwinding=sys.exc_info()[1] is not None),
            "random": randomness.capture(runtime.devices) if has_random_state else None,
            "saved_at": time.time(),
            "modes": self.entries.modes(),
            "by_hand": self.is_saved_by_hand,
            "began_trained": self._may_be_trained,  # so the hyperparameters may not be as the app builds them
        }
        gpus = sum(device.type == "cuda" for device in self.devices)
        return replace(taken, extras=extras, loop=serialise(loop), gpus_per_rank=gpus)

    def _may_copy(self, taken: snapshot.Snapshot) -> bool:
        if self._background is not None:
            return self._background
        # The node's other ranks are about to ask for as much, and the app should keep half of what is left.
        needs = needs_of(taken)
        lacking = needs.other_bytes + (0 if self._buffer.is_ready_for(needs) else needs.mapped_bytes)
        return not lacking or 2 * lacking * self._runtime.local_world_size < memory.available_bytes()


def _find_differing(parts: dict[str, Parts], skipped: set[str], collective: StoreCollective) -> list[str]:
    if collective.world_size == 1:
        return []
    compared = {name: each for name, each in parts.items() if name not in skipped}
    unlike_any = {name: {"": collective.rank} for name in skipped & parts.keys()}
    return collective.together(
        "Comparing the ranks' state for a save",
        each=lambda: replicas.fingerprints(compared, collective.world_size) | unlike_any,
        then=replicas.differing,
        answer=list[str],
    )
