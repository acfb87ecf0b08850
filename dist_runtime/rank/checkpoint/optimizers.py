"""An optimizer's state, saved and loaded without the changes that `load_state_dict` makes to it.

That casts the state to each parameter's dtype, and replaces the groups and the tensors in them.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from dist_runtime.rank import warnings

# Keys that we add to a state_dict, where there is something to note.
_OWN_DTYPE = "state_with_own_dtype"
_AS_BUILT = "settings_as_built"

Notes = dict[str, list[tuple[int, Any]]]

_built = WeakIdKeyDictionary()  # the tensors that groups had at first, to which the app may hold references


def note_as_built(optimizer: Optimizer) -> None:
    """Remember the settings that are tensors, such as a learning rate."""
    _built.update(
        (tensor, True) for value in _tensor_settings(optimizer).values() for tensor in _tensors(value)
    )


def notes_on(optimizer: Optimizer) -> Notes:
    """What `load` needs to know besides the `state_dict()`. For most optimizers, nothing."""
    states = getattr(optimizer, "state", {})
    notes = {
        _OWN_DTYPE: [
            (index, key)
            for index, parameter in enumerate(parameters_of(optimizer))
            if isinstance(state := states.get(parameter), Mapping)
            for key, value in state.items()
            if key != "step" and isinstance(value, torch.Tensor) and value.dtype != parameter.dtype
        ],
        _AS_BUILT: [
            place
            for place, value in _tensor_settings(optimizer).items()
            if all(tensor in _built for tensor in _tensors(value))
        ],
    }
    return {name: places for name, places in notes.items() if places}


def state_dict(optimizer: Optimizer) -> Any:
    """Its `state_dict()`, with the notes on it."""
    saved = optimizer.state_dict()
    return saved | notes_on(optimizer) if has_torchs_form(saved) else saved


@torch.no_grad()
def load(optimizer: Optimizer, saved: Any) -> None:
    """Load what `state_dict` has returned, into the groups that the optimizer has."""
    if not has_torchs_form(saved):
        optimizer.load_state_dict(saved)
        return
    groups, before, settings = (
        list(optimizer.param_groups),
        dict(vars(optimizer)),
        _tensor_settings(optimizer),
    )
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
    for number, key in settings.keys() & saved.get(_AS_BUILT, []):
        groups[number][key] = _refill(settings[number, key], groups[number][key])
    _undo_casts(optimizer, saved)


@contextlib.contextmanager
def loading_with(optimizer: Optimizer, notes: Notes) -> Iterator[None]:
    """Turn a framework's next call of the optimizer's `load_state_dict` into `load`."""
    with contextlib.ExitStack() as patch:

        def load_once(*args: Any, **kwargs: Any) -> None:
            patch.close()
            match [*args, *kwargs.values()]:
                case [saved] if has_torchs_form(saved):
                    load(optimizer, saved | notes)
                case _:  # a form of its own, as DeepSpeed's wrappers have
                    optimizer.load_state_dict(*args, **kwargs)

        if notes:
            vars(optimizer)["load_state_dict"] = load_once
            patch.callback(delattr, optimizer, "load_state_dict")
        yield


def keep_settings(optimizer: Optimizer) -> Callable[[], None]:
    """Copy the numbers that a schedule may change. Returns a function that puts them back."""
    settings = [
        (group, key, value)
        for group in optimizer.param_groups
        for key, value in group.items()
        if isinstance(value, float | tuple | torch.Tensor)
    ]
    contents = [(tensor, tensor.detach().clone()) for *_, value in settings for tensor in _tensors(value)]

    def put_back() -> None:
        for group, key, value in settings:
            group[key] = value
        for tensor, content in contents:
            tensor.detach().copy_(content)

    return put_back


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
        for (number, key), tensor in _tensor_settings(optimizer).items()
        if isinstance(tensor, torch.Tensor)
        and tensor is optimizer.optim.param_groups[number].get(key)
        and bool((tensor == saved["groups"][number][key]).all())
    ]
    for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
        group.update(settings, params=group["params"])
    for number, key, tensor in restored:
        optimizer.param_groups[number][key] = tensor


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """An optimizer's parameters, in the order that numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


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


def _undo_casts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    if _OWN_DTYPE not in saved:
        return
    names = [name for group in saved["param_groups"] for name in group["params"]]  # or numbers
    pairs = dict(enumerate(zip(parameters_of(optimizer), names, strict=False)))
    for index, key in saved[_OWN_DTYPE]:
        if index in pairs:
            parameter, name = pairs[index]
            state, original = (
                getattr(optimizer, "state", {}).get(parameter, {}),
                saved["state"].get(name, {}).get(key),
            )
            if original is not None and key in state and state[key].dtype != original.dtype:
                state[key] = original.to(state[key].device)


def _tensor_settings(optimizer: Optimizer) -> dict[tuple[int, str], Any]:
    """Each setting that is a tensor or a tuple with some, by its group's number and its key."""
    return {
        (number, key): value
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key != "params" and _tensors(value)
    }


def _tensors(setting: object) -> list[torch.Tensor]:
    return [
        each
        for each in (setting if isinstance(setting, tuple) else [setting])
        if isinstance(each, torch.Tensor)
    ]


def _refill(built: Any, loaded: Any) -> Any:
    """The loaded setting, in the tensors that the app has built."""
    if type(built) is type(loaded) is tuple and len(built) == len(loaded):
        return tuple(map(_refill, built, loaded))
    return built.copy_(loaded) if torch.is_tensor(built) and torch.is_tensor(loaded) else loaded
