"""An optimizer's state, saved and loaded without the changes that `load_state_dict` makes to it.

That casts the state to each parameter's dtype, and replaces the groups and the tensors in them.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from dist_runtime.rank import warnings

# Keys that we add to a state_dict, where there is something to note.
_OWN_DTYPE = "state_with_own_dtype"
_AS_BUILT = "settings_as_built"

_built = WeakIdKeyDictionary()  # the tensors that groups had at first, to which the app may hold references


def note_as_built(optimizer: Optimizer) -> None:
    """Remember the settings that are tensors, such as a learning rate."""
    _built.update((tensor, True) for *_, tensor in tensor_settings(optimizer))


def state_dict(optimizer: Optimizer) -> Any:
    """Its `state_dict()`, with what `load` needs to know."""
    saved, parameters = optimizer.state_dict(), dict(enumerate(parameters_of(optimizer)))
    if not has_torchs_form(saved):
        return saved
    notes = {
        _OWN_DTYPE: [
            (index, key)
            for index, state in saved["state"].items()
            if index in parameters and isinstance(state, Mapping)
            for key, value in state.items()
            if key != "step" and isinstance(value, torch.Tensor) and value.dtype != parameters[index].dtype
        ],
        _AS_BUILT: [(number, key) for number, key, tensor in tensor_settings(optimizer) if tensor in _built],
    }
    return saved | {name: places for name, places in notes.items() if places}


@torch.no_grad()
def load(optimizer: Optimizer, saved: Any) -> None:
    """Load what `state_dict` has returned, into the groups that the optimizer has."""
    if not has_torchs_form(saved):
        optimizer.load_state_dict(saved)
        return
    groups, before = list(optimizer.param_groups), dict(vars(optimizer))
    tensors = {(number, key): tensor for number, key, tensor in tensor_settings(optimizer)}
    optimizer.load_state_dict(
        {key: value for key, value in saved.items() if key not in (_OWN_DTYPE, _AS_BUILT)}
    )
    for group, loaded in zip(groups, map(dict, optimizer.param_groups), strict=False):
        group.clear()
        group.update(loaded)
    optimizer.param_groups[: len(groups)] = groups
    is_torchs = type(optimizer).load_state_dict is Optimizer.load_state_dict
    if is_torchs and {"state", "param_groups"} <= before.keys():  # a wrapper may share these two
        before["state"].clear()
        before["state"].update(optimizer.state)
        optimizer.state, optimizer.param_groups = before["state"], before["param_groups"]
    for number, key in saved.get(_AS_BUILT, []):
        if (tensor := tensors.get((number, key))) is not None:
            groups[number][key] = tensor.copy_(groups[number][key])
    parameters = parameters_of(optimizer)
    for index, key in saved.get(_OWN_DTYPE, []):
        state, original = (
            getattr(optimizer, "state", {}).get(parameters[index], {}),
            saved["state"][index][key],
        )
        if key in state and state[key].dtype != original.dtype:
            state[key] = original.to(state[key].device)


def is_zero(value: object) -> bool:
    """Whether it is a ZeroRedundancyOptimizer."""
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return zero is not None and isinstance(value, zero.ZeroRedundancyOptimizer)


def zero_state_dict(optimizer: Any) -> dict[str, Any]:
    """This rank's shard of a ZeroRedundancyOptimizer. Its own `state_dict()` needs them all on one rank."""
    settings = [{**group, "params": None} for group in optimizer.param_groups]
    return {"shard": state_dict(optimizer.optim), "groups": settings}


def load_zero(optimizer: Any, saved: dict[str, Any]) -> None:
    """Load what `zero_state_dict` has returned."""
    load(optimizer.optim, saved["shard"])
    # Those that it shares with its shard's optimizer have just been restored in place.
    restored = [
        (number, key, tensor)
        for number, key, tensor in tensor_settings(optimizer)
        if tensor is optimizer.optim.param_groups[number].get(key)
        and bool((tensor == saved["groups"][number][key]).all())
    ]
    for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(settings, params=group["params"])
    for number, key, tensor in restored:
        optimizer.param_groups[number][key] = tensor


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """An optimizer's parameters, in the order that numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def tensor_settings(optimizer: Optimizer) -> Iterator[tuple[int, str, torch.Tensor]]:
    """Each setting that is a tensor, with its group's number and its key."""
    for number, group in enumerate(optimizer.param_groups):
        yield from ((number, key, value) for key, value in group.items() if isinstance(value, torch.Tensor))


def warn_of_inner_ones(optimizers: Mapping[str, Optimizer]) -> None:
    """Warn of a wrapper, such as SAM, whose `state_dict()` leaves out the optimizer inside it."""
    saved_states = {id(getattr(each, "state", None)) for each in optimizers.values()}
    for name, optimizer in optimizers.items():
        has_own_way = type(optimizer).state_dict is not Optimizer.state_dict
        for attribute, inner in {} if has_own_way else vars(optimizer).items():
            if isinstance(inner, Optimizer) and id(inner.state) not in saved_states:
                warnings.warn(
                    f"The state_dict() of {name!r} leaves out the optimizer inside it, whose state would be "
                    f"lost in a resume. Add its .{attribute} to the Checkpointer's state too."
                )


def has_torchs_form(saved: object) -> bool:
    """Whether a state_dict is laid out as torch's. One that combines several optimizers need not be."""
    return isinstance(saved, dict) and isinstance(saved.get("state"), dict) and "param_groups" in saved
