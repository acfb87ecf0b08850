"""The things that an app asks us to keep, and how each kind turns into data and back.

Modules and optimizers are shared: their tensors are replicated or DTensor-sharded, and go through
`torch.distributed.checkpoint`. All else is each rank's own.
"""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import loaders, serialisation

Tensors = dict[str, torch.Tensor]
Stored = Mapping[str, TensorStorageMetadata]


@dataclass(frozen=True)
class Own:
    """An entry that each rank saves for itself, through its `state_dict()`."""

    value: Any
    may_follow: bool  # to another number of ranks, if it was the same on all

    def capture(self) -> Any:
        return loaders.capture(self.value) if isinstance(self.value, DataLoader) else self.value.state_dict()

    def apply(self, saved: Any) -> None:
        if isinstance(self.value, DataLoader):
            loaders.apply(self.value, saved)
        else:
            self.value.load_state_dict(saved)


@dataclass(frozen=True)
class SharedModule:
    """A module whose tensors are saved once for all ranks."""

    module: nn.Module

    def split(self) -> tuple[Tensors, Any]:
        """Its tensors, under the names that they have with no wrapper, and the rest."""
        state = self._state()
        tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
        return tensors, {key: value for key, value in state.items() if key not in tensors}

    def buffers(self) -> Tensors:
        """The module's buffers, which can differ by rank, as BatchNorm's statistics do."""
        ids = {id(buffer) for buffer in self.module.buffers() if not isinstance(buffer, dtensor.DTensor)}
        return {key: value.detach() for key, value in self._state(keep_vars=True).items() if id(value) in ids}

    def targets(self, stored: Stored, rest: Any) -> Tensors:
        """The tensors to load into. Raises CheckpointError if the checkpoint has others."""
        tensors = self.split()[0]
        ours = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        theirs = {key: tuple(entry.size) for key, entry in stored.items()}
        for key in sorted(ours.keys() | theirs.keys()):
            if ours.get(key) != theirs.get(key):
                raise CheckpointError(
                    f"{key} is {ours.get(key, 'absent')} here, "
                    f"but {theirs.get(key, 'absent')} in the checkpoint"
                )
        return tensors

    def apply(self, tensors: Tensors, rest: Any) -> None:
        loaded, state, wrappers = tensors | rest, self.module.state_dict(), self._wrappers()
        state.update({key: loaded[_unwrapped(key, wrappers)] for key in state})
        self.module.load_state_dict(state)

    def _state(self, keep_vars: bool = False) -> dict[str, Any]:
        wrappers = self._wrappers()
        state = self.module.state_dict(keep_vars=keep_vars)
        return {_unwrapped(key, wrappers): value for key, value in state.items()}

    def _wrappers(self) -> list[tuple[str, str]]:
        """Each wrapper's prefix and what it adds to it, the innermost first."""
        found = []
        for name, module in self.module.named_modules(remove_duplicate=False):
            prefix = f"{name}." if name else ""
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                found.append((prefix, "module."))
            elif "_orig_mod" in module._modules:
                found.append((prefix, "_orig_mod."))
        return found[::-1]


@dataclass(frozen=True)
class SharedOptimizer:
    """An optimizer whose tensors are saved once for all ranks."""

    optimizer: Optimizer

    def split(self) -> tuple[Tensors, Any]:
        saved = self.optimizer.state_dict()
        tensors: Tensors = {}
        rest = {**saved, "state": {index: {} for index in saved["state"]}}
        placements = {}
        for index, state in saved["state"].items():
            for name, value in state.items():
                if not isinstance(value, torch.Tensor):
                    rest["state"][index][name] = value
                    continue
                tensors[f"{index}.{name}"] = value
                if isinstance(value, dtensor.DTensor):
                    placements[f"{index}.{name}"] = [getattr(how, "dim", None) for how in value.placements]
        return tensors, (rest, placements)

    def buffers(self) -> Tensors:
        return {}

    def targets(self, stored: Stored, rest: Any) -> Tensors:
        """New tensors to load into, shaped as the checkpoint says.

        A fresh optimizer has no state to go by, nor has a parameter with no gradient.
        """
        saved, placements = rest
        ours, theirs = (
            [len(group["params"]) for group in of] for of in (self._groups, saved["param_groups"])
        )
        if ours != theirs:
            raise CheckpointError(f"its groups have {ours} parameters here, but {theirs} in the checkpoint")
        parameters = [parameter for group in self._groups for parameter in group["params"]]
        return {
            key: _allocate(entry, parameters[int(key.partition(".")[0])], placements.get(key))
            for key, entry in stored.items()
        }

    def apply(self, tensors: Tensors, rest: Any) -> None:
        saved, _ = rest
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            saved["state"][int(index)][name] = tensor
        self.optimizer.load_state_dict(saved)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups


Shared = SharedModule | SharedOptimizer


def sort_entries(
    state: Mapping[str, Any], per_rank: Collection[str]
) -> tuple[dict[str, Shared], dict[str, Own]]:
    """Divide the app's state into shared and own entries. Refuses what a save would fail on, or lose."""
    if unknown := set(per_rank) - state.keys():
        raise ValueError(f"per_rank names {sorted(unknown)}, but the state has only {list(state)}.")
    own_parameters = {
        id(parameter)
        for name in per_rank
        if isinstance(state[name], nn.Module)
        for parameter in state[name].parameters()
    }
    shared: dict[str, Shared] = {}
    own: dict[str, Own] = {}
    for name, value in state.items():
        _check(name, value)
        if isinstance(value, nn.Module) and name not in per_rank:
            shared[name] = SharedModule(value)
        elif isinstance(value, Optimizer) and name not in per_rank and not _trains(value, own_parameters):
            shared[name] = SharedOptimizer(value)
        else:
            own[name] = Own(
                value, may_follow=name not in per_rank and not isinstance(value, DataLoader | Optimizer)
            )
    return shared, own


def _check(name: str, value: object) -> None:
    if not (isinstance(name, str) and name and "." not in name):
        raise TypeError(f"{name!r} cannot name a part of a checkpoint. Use a string with no dot in it.")
    if not loaders.is_stateful(value):
        cure = (
            "Pass it to Checkpointer.epochs() instead, or use torchdata's StatefulDataLoader."
            if isinstance(value, DataLoader)
            else "Wrap it in an object that has both."
        )
        raise TypeError(
            f"{name!r}, a {type(value).__name__}, has no state_dict() and load_state_dict(). {cure}"
        )
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(value, nn.Module) and fsdp.FullyShardedDataParallel.fsdp_modules(value):
        raise TypeError(f"{name!r} uses FSDP1, whose optimizer shards cannot be told apart. Use fully_shard.")
    try:
        if isinstance(value, Optimizer):
            value.state_dict()
        elif not isinstance(value, nn.Module | DataLoader):  # asking a loader would start it
            serialisation.check(value.state_dict())  # type: ignore[attr-defined]
    except Exception as error:
        raise TypeError(
            f"The state of {name!r} cannot be saved ({error}). Its state_dict() must work on every rank "
            "and hold only what pickles."
        ) from error


def _trains(optimizer: Optimizer, parameter_ids: set[int]) -> bool:
    return any(
        id(parameter) in parameter_ids for group in optimizer.param_groups for parameter in group["params"]
    )


def _unwrapped(key: str, wrappers: list[tuple[str, str]]) -> str:
    for prefix, added in wrappers:
        if key.startswith(prefix + added):
            key = prefix + key.removeprefix(prefix + added)
    return key


def _allocate(
    entry: TensorStorageMetadata, parameter: torch.Tensor, sharded_dims: list[int | None] | None
) -> torch.Tensor:
    dtype = entry.properties.dtype
    if entry.size == parameter.shape and parameter.dim():
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if sharded_dims and isinstance(parameter, dtensor.DTensor):  # a factored state, such as Adafactor's
        how = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in sharded_dims]
        return dtensor.empty(*entry.size, dtype=dtype, device_mesh=parameter.device_mesh, placements=how)
    return torch.empty(entry.size, dtype=dtype, device="cpu")
