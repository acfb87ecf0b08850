"""Modules and optimizers, whose tensors are replicated or sharded, and are saved once for all ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import optimizers

Tensors = dict[str, torch.Tensor]
Stored = Mapping[str, TensorStorageMetadata]

_CLASS = "optimizer_class"


@dataclass(frozen=True)
class Parts:
    """An entry's state, divided by how it is written."""

    tensors: Tensors  # go through `torch.distributed.checkpoint`
    rest: Any  # is pickled
    buffers: Tensors = field(default_factory=dict)  # those of the tensors that may differ by rank

    @property
    def has_dtensors(self) -> bool:
        return any(isinstance(tensor, dtensor.DTensor) for tensor in self.tensors.values())


@dataclass(frozen=True)
class SharedModule:
    """A module, under the names that its tensors have with no wrapper."""

    module: nn.Module

    def split(self) -> Parts:
        state = {key: value for key, value in self.state().items() if not is_lazy(value)}
        tensors = {key: value.detach() for key, value in state.items() if _is_dense(value)}
        ids = {id(buffer) for buffer in self.module.buffers() if not isinstance(buffer, dtensor.DTensor)}
        return Parts(
            tensors,
            {key: value for key, value in state.items() if key not in tensors},
            {key: tensor for key, tensor in tensors.items() if id(state[key]) in ids},
        )

    def targets(self, stored: Stored, rest: Any) -> Tensors:
        """The tensors to load into. Raises CheckpointError if the checkpoint has others."""
        return _checked(self.split().tensors, stored)

    def apply(self, tensors: Tensors, rest: Any) -> None:
        loaded, state, wrappers = tensors | rest, self.module.state_dict(), self._wrappers()
        state.update({key: loaded[_unwrapped(key, wrappers)] for key in state if not is_lazy(state[key])})
        self.module.load_state_dict(state)

    def comparable(self) -> object:
        return self.state()

    def state(self) -> dict[str, Any]:
        """Its `state_dict()`, with the live parameters and buffers."""
        return self._unwrap(self.module.state_dict(keep_vars=True))

    def parameters(self) -> Tensors:
        return self._unwrap(dict(self.module.named_parameters()))

    def submodules(self) -> dict[str, nn.Module]:
        """By the prefix that their keys have in the state."""
        named = self.module.named_modules(remove_duplicate=False)
        return self._unwrap({f"{name}." if name else "": module for name, module in named})

    def _unwrap(self, by_key: Mapping[str, Any]) -> dict[str, Any]:
        wrappers = self._wrappers()
        return {_unwrapped(key, wrappers): value for key, value in by_key.items()}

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
class LooseParameters:
    """Those that an optimizer trains and no entry holds, such as a temperature."""

    parameters: Tensors

    def split(self) -> Parts:
        return Parts({key: parameter.detach() for key, parameter in self.parameters.items()}, None)

    def targets(self, stored: Stored, rest: Any) -> Tensors:
        # The Checkpointer that saved them may have had a module that this one lacks, and the other way round.
        tensors = {key: tensor for key, tensor in self.split().tensors.items() if key in stored}
        return _checked(tensors, {key: stored[key] for key in tensors})

    def apply(self, tensors: Tensors, rest: Any) -> None:
        for key in tensors.keys() & self.parameters.keys():
            self.parameters[key].detach().copy_(tensors[key])

    def comparable(self) -> object:
        return self.parameters


@dataclass(frozen=True)
class SharedOptimizer:
    """An optimizer, with its tensors under the number of their parameter."""

    optimizer: Optimizer

    @property
    def _class_name(self) -> str:
        return type(self.optimizer).__name__

    def split(self) -> Parts:
        saved = optimizers.state_dict(self.optimizer)
        tensors: Tensors = {}
        rest = {**saved, "state": {index: {} for index in saved["state"]}, _CLASS: self._class_name}
        placements = {}
        for index, state in saved["state"].items():
            if not isinstance(index, int):  # it belongs to no parameter, as MADGRAD's count of steps
                rest["state"][index] = state
                continue
            for name, value in state.items():
                if not _is_dense(value):
                    rest["state"][index][name] = value
                    continue
                tensors[f"{index}.{name}"] = value
                if isinstance(value, dtensor.DTensor):
                    placements[f"{index}.{name}"] = [getattr(how, "dim", None) for how in value.placements]
        return Parts(tensors, (rest, placements))

    def targets(self, stored: Stored, rest: Any) -> Tensors:
        """New tensors to load into, shaped as the checkpoint says.

        A fresh optimizer has no state to go by, nor has a parameter with no gradient.
        """
        saved, placements = rest
        groups = self.optimizer.param_groups
        ours, theirs = ([len(group["params"]) for group in of] for of in (groups, saved["param_groups"]))
        if ours != theirs:
            raise CheckpointError(f"its groups have {ours} parameters here, but {theirs} in the checkpoint")
        # A wrapper, a subclass or another release only adds settings, and can take the state over.
        saved_by, here, there = saved.get(_CLASS), groups[0].keys(), saved["param_groups"][0].keys()
        if saved_by not in (None, self._class_name) and here - there and there - here - {"initial_lr"}:
            raise CheckpointError(
                f"the optimizer is {self._class_name} here, but {saved_by} in the checkpoint. "
                "load_checkpoint can take the weights alone"
            )
        parameters = optimizers.parameters_of(self.optimizer)
        return {
            key: _allocate(entry, parameters[int(key.partition(".")[0])], placements.get(key))
            for key, entry in stored.items()
        }

    def apply(self, tensors: Tensors, rest: Any) -> None:
        saved, _ = rest
        for key, tensor in tensors.items():
            index, _, name = key.partition(".")
            saved["state"][int(index)][name] = tensor
        optimizers.load(self.optimizer, {key: value for key, value in saved.items() if key != _CLASS})

    def comparable(self) -> object:
        return self.optimizer.state_dict()


Shared = SharedModule | LooseParameters | SharedOptimizer


def _is_dense(value: object) -> bool:
    """Whether it is a tensor of a kind that `torch.distributed.checkpoint` reads back."""
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def _checked(tensors: Tensors, stored: Stored) -> Tensors:
    ours = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    theirs = {key: tuple(entry.size) for key, entry in stored.items()}
    for key in sorted(ours.keys() | theirs.keys()):
        if ours.get(key) != theirs.get(key):
            raise CheckpointError(
                f"{key} is {ours.get(key, 'absent')} here, but {theirs.get(key, 'absent')} in the checkpoint"
            )
    return tensors


def _unwrapped(key: str, wrappers: list[tuple[str, str]]) -> str:
    for prefix, added in wrappers:
        if key.startswith(prefix + added):
            key = prefix + key.removeprefix(prefix + added)
    return key


def _allocate(
    entry: TensorStorageMetadata, parameter: torch.Tensor, sharded_dims: list[int | None] | None
) -> torch.Tensor:
    dtype = entry.properties.dtype
    if entry.size == parameter.shape and parameter.dim() and _is_dense(parameter):
        return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
    if sharded_dims and isinstance(parameter, dtensor.DTensor):  # a factored state, such as Adafactor's
        how = [dtensor.Replicate() if dim is None else dtensor.Shard(dim) for dim in sharded_dims]
        return dtensor.empty(*entry.size, dtype=dtype, device_mesh=parameter.device_mesh, placements=how)
    return torch.empty(entry.size, dtype=dtype, device="cpu")
