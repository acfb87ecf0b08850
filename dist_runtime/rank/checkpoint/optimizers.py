"""An optimizer's state, saved and loaded without the changes that `load_state_dict` makes to it.

That casts the state to each parameter's dtype, and replaces the groups and the tensors in them.
"""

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
    if not _has_torchs_form(saved):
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
    if not _has_torchs_form(saved):
        optimizer.load_state_dict(saved)
        return
    groups = list(optimizer.param_groups)
    tensors = {(number, key): tensor for number, key, tensor in tensor_settings(optimizer)}
    optimizer.load_state_dict(
        {key: value for key, value in saved.items() if key not in (_OWN_DTYPE, _AS_BUILT)}
    )
    for group, loaded in zip(groups, map(dict, optimizer.param_groups), strict=False):
        group.clear()
        group.update(loaded)
    optimizer.param_groups[: len(groups)] = groups
    for number, key in saved.get(_AS_BUILT, []):
        if (tensor := tensors.get((number, key))) is not None:
            groups[number][key] = tensor.copy_(groups[number][key])
    parameters = parameters_of(optimizer)
    for index, key in saved.get(_OWN_DTYPE, []):
        state, original = optimizer.state[parameters[index]], saved["state"][index][key]
        if key in state and state[key].dtype != original.dtype:
            state[key] = original.to(state[key].device)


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


def _has_torchs_form(saved: object) -> bool:
    """One that combines several optimizers may have a form of its own."""
    return isinstance(saved, dict) and isinstance(saved.get("state"), dict) and "param_groups" in saved
