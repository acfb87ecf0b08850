"""State that changes shape as the run trains: lazy modules, observers, growing buffers, new parameter groups.

A save notes what is no longer as the app built it. A restore makes the same changes before it loads.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.errors import CheckpointError
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint.entries import Entries
from dist_runtime.rank.checkpoint.optimizers import parameters_of
from dist_runtime.rank.checkpoint.shared import SharedModule

Form = tuple[tuple[int, ...], torch.dtype, int]  # the shape, the type, and the size of a compressed layout


class Structure:
    """The shapes and the groups that the entries have when this is made, and what has changed since."""

    def __init__(self, entries: Entries) -> None:
        self._entries = entries
        modules = entries.modules.items()
        self._forms = {name: {key: _form(each) for key, each in _tensors(module)} for name, module in modules}
        self._submodules = {name: set(module.submodules()) for name, module in modules}
        self._groups = {name: _group_sizes(optimizer) for name, optimizer in entries.optimizers.items()}
        keys = self._parameter_keys()
        self._trained = {
            name: {keys.get(id(parameter)) for parameter in parameters_of(optimizer)}
            for name, optimizer in entries.optimizers.items()
        }

    def capture(self) -> dict[str, Any]:
        """The changes that `apply` can make again. It warns of any other."""
        return {
            "forms": {name: dict(self._changed_forms(name)) for name in self._forms},
            "groups": {name: self._added_groups(name) for name in self._groups},
        }

    def apply(self, saved: dict[str, Any]) -> None:
        """Give the entries the shapes and the groups that they had at the save."""
        for name, module in self._entries.modules.items():
            if forms := saved["forms"].get(name):
                _reshape(module, forms)
        for name, optimizer in self._entries.optimizers.items():
            for number, keys in saved["groups"].get(name, {}).items():
                if number == len(optimizer.param_groups):
                    self._add_group(optimizer, keys)

    def _changed_forms(self, name: str) -> Iterator[tuple[str, Form]]:
        module, before = self._entries.modules[name], self._forms[name]
        now = dict(_tensors(module))
        changed = [key for key in now if key not in before or _form(now[key]) != before[key]]
        lost = [key for key in before if key not in now]
        for key in changed:
            tensor, form = now[key], _form(now[key])
            has_a_place = key in before or (
                not isinstance(tensor, nn.Parameter) and _prefix(key) in self._submodules[name]
            )
            is_ordinary = tensor.layout == torch.strided and not isinstance(tensor, dtensor.DTensor)
            if form is not None and has_a_place and is_ordinary and not tensor.is_quantized:
                yield key, form
            else:
                lost.append(key)
        if lost:
            _warn_of_change(name, f"has gained, lost or reshaped {min(lost)}")

    def _added_groups(self, name: str) -> dict[int, list[str]]:
        optimizer, before = self._entries.optimizers[name], self._groups[name]
        if _group_sizes(optimizer) == before:
            return {}
        keys = self._parameter_keys()
        added = {number: group["params"] for number, group in enumerate(optimizer.param_groups)}
        added = {number: parameters for number, parameters in added.items() if number >= len(before)}
        if _group_sizes(optimizer)[: len(before)] != before:
            _warn_of_change(name, "has other parameters in its groups")
        elif any(id(parameter) not in keys for parameters in added.values() for parameter in parameters):
            _warn_of_change(name, "has a new group, with parameters that no entry holds")
        elif any(
            keys[id(each)] in self._trained[name] for parameters in added.values() for each in parameters
        ):
            _warn_of_change(name, "has a new group, with parameters that have replaced some of its own")
        else:
            return {number: [keys[id(each)] for each in parameters] for number, parameters in added.items()}
        return {}

    def _parameter_keys(self) -> dict[int, str]:
        return {id(parameter): key for key, parameter in self._entries.held_parameters().items()}

    def _add_group(self, optimizer: Optimizer, keys: list[str]) -> None:
        held = self._entries.held_parameters()
        if absent := set(keys) - held.keys():
            raise CheckpointError(f"an optimizer has a group with {min(absent)}, which the state lacks here")
        parameters = [held[key].requires_grad_() for key in keys]  # apps unfreeze what they add
        optimizer.add_param_group({"params": parameters})
        _ignore_adding_again(optimizer, set(map(id, parameters)))


def _tensors(module: SharedModule) -> Iterator[tuple[str, torch.Tensor]]:
    return ((key, each) for key, each in module.state().items() if isinstance(each, torch.Tensor))


def _form(tensor: torch.Tensor) -> Form | None:
    if nn.parameter.is_lazy(tensor):
        return None
    is_compressed = tensor.layout not in (torch.strided, torch.sparse_coo)
    return tuple(tensor.shape), tensor.dtype, tensor.values().numel() if is_compressed else 0


def _prefix(key: str) -> str:
    return key[: key.rfind(".") + 1]


def _group_sizes(optimizer: Optimizer) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _reshape(module: SharedModule, forms: dict[str, Form]) -> None:
    tensors, owners = dict(_tensors(module)), module.submodules()
    for key, (shape, dtype, _) in forms.items():
        tensor: Any = tensors.get(key)
        if tensor is None and (owner := owners.get(_prefix(key))) is not None:
            device = next((each.device for each in tensors.values()), None)
            owner.register_buffer(key.rpartition(".")[2], torch.empty(shape, dtype=dtype, device=device))
        elif nn.parameter.is_lazy(tensor):
            tensor.materialize(shape, dtype=dtype)
        elif tensor is not None and (tensor.shape, tensor.dtype) != (shape, dtype):
            tensor.data = torch.empty(shape, dtype=dtype, device=tensor.device)


def _ignore_adding_again(optimizer: Optimizer, restored: set[int]) -> None:
    """An app that adds the group as an epoch starts does so again if that epoch is resumed."""
    add = optimizer.add_param_group

    def add_unless_restored(param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        parameters = [given] if isinstance(given, torch.Tensor) else list(given)
        if {id(each[1] if isinstance(each, tuple) else each) for each in parameters} != restored:
            add({**param_group, "params": parameters})

    optimizer.add_param_group = add_unless_restored  # type: ignore[method-assign]


def _warn_of_change(name: str, change: str) -> None:
    warnings.warn(
        f"Since restore(), {name!r} {change}. Its checkpoints will not load into what the app builds at its "
        "start. Make that change before restore(), or give each phase a Checkpointer with a directory of its "
        "own."
    )
