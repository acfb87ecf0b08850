"""State that has no `state_dict()`: containers, tensors, arrays and random generators, restored in place."""

import dataclasses
import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from dist_runtime.rank.checkpoint import loaders, randomness

_CONTAINERS = (dict, list, set, deque)
_GENERATORS = get_args(randomness.Generator)

Keys = tuple[Any, ...]  # lead to an item in nested containers
Originals = dict[Keys, Callable[[], Any]]


def is_plain(value: object) -> bool:
    """Whether this module can keep the value."""
    return isinstance(
        value, (*_CONTAINERS, *_GENERATORS, torch.Tensor, np.ndarray)
    ) and not loaders.is_stateful(value)


def find_live_object(value: object) -> object:
    """The first module, optimizer or the like in a container, which a restore would swap for a copy."""
    if loaders.is_stateful(value) or isinstance(value, nn.Parameter):
        return value
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return next((found for each in inside if (found := find_live_object(each)) is not None), None)


def originals_in(value: object) -> Originals:
    """The tensors, arrays and records that a container holds now. The app may hold them elsewhere too."""
    return {keys: _reference_to(each) for keys, each in _leaves_in(value)}


def capture_entry(value: Any, originals: Originals) -> dict[str, Any]:
    """`capture`, and how to restore the tensors, arrays and records inside.

    One that the app has only changed in place is restored in place. One that it has replaced is replaced, as
    the first may be part of something else, like `best = model.state_dict()`.
    """
    inside = dict(_leaves_in(value))
    return {
        "state": capture(value),
        "in_place": [
            keys for keys, each in inside.items() if keys in originals and originals[keys]() is each
        ],
        "from_a_graph": [keys for keys, each in inside.items() if getattr(each, "grad_fn", None) is not None],
    }


def apply_entry(value: Any, saved: dict[str, Any]) -> None:
    """Put back what `capture_entry` returned."""
    state, present = saved["state"], dict(_leaves_in(value))
    loaded = dict(_leaves_in(state))
    for keys in loaded.keys() & saved["from_a_graph"]:
        loaded[keys].requires_grad_(False)  # it has come back as a leaf, which `+=` refuses
    in_place = [
        keys for keys in present.keys() & saved["in_place"] if keys in loaded and _is_writable(present[keys])
    ]
    for keys in sorted(in_place, key=len, reverse=True):  # a record after its fields
        apply(present[keys], loaded[keys])
        holder = functools.reduce(lambda outer, key: _contents(outer[key]), keys[:-1], state)
        holder[keys[-1]] = present[keys]
    apply(value, state)


def capture(value: Any) -> Any:
    """The value as data that pickles. It may share memory with the value."""
    match value:
        case _ if isinstance(value, randomness.Generator):
            return randomness.state_of(value)
        case torch.Tensor():
            return value.detach()
        case dict():
            return dict(value)  # a defaultdict's factory need not pickle
    return value


def apply(value: Any, saved: Any) -> None:
    """Put back what `capture` returned, into the same object."""
    match value:
        case _ if isinstance(value, randomness.Generator):
            randomness.set_state(value, saved)
        case torch.Tensor() if (value.shape, value.dtype, value.layout) == (
            saved.shape,
            saved.dtype,
            torch.strided,
        ):
            value.detach().copy_(saved.detach())
        case torch.Tensor():
            value.data = saved.to(value.device)
        case np.ndarray():
            value[...] = saved
        case _ if is_record(value):
            apply(vars(value), vars(saved))
        case dict():
            items = {key: _renewed(value.get(key), each) for key, each in saved.items()}
            value.clear()
            for key, each in items.items():  # a Counter's update() would add
                value[key] = each
        case list():
            value[:] = [*map(_renewed, value, saved), *saved[len(value) :]]
        case set() | deque():
            value.clear()
            (value.update if isinstance(value, set) else value.extend)(saved)


def _leaves_in(value: object) -> Iterator[tuple[Keys, Any]]:
    """The tensors, arrays and records inside. Records may refer to each other, so each is entered once."""
    holders: list[tuple[Keys, Any]] = [((), value)]
    entered = set()
    for keys, holder in holders:
        inside = _contents(holder)
        for key, each in inside.items() if isinstance(inside, dict) else enumerate(inside):
            if isinstance(each, torch.Tensor | np.ndarray) or is_record(each):
                yield (*keys, key), each
            if (isinstance(each, dict | list) or is_record(each)) and id(each) not in entered:
                entered.add(id(each))
                holders.append(((*keys, key), each))


def _is_writable(value: object) -> bool:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:  # an expanded one repeats elements
        return all(stride or size <= 1 for size, stride in zip(value.shape, value.stride(), strict=True))
    return not isinstance(value, np.ndarray) or value.flags.writeable


def _contents(value: object) -> Any:
    return vars(value) if is_record(value) else value if isinstance(value, dict | list) else ()


def _reference_to(value: object) -> Callable[[], Any]:
    """A weak one, except to a record: a namespace allows none."""
    return (lambda: value) if is_record(value) else weakref.ref(value)


def _renewed(old: object, saved: object) -> object:
    """The saved item, in the old object where the app may hold that too, as in `losses = stats["losses"]`."""
    is_refillable = isinstance(old, (*_CONTAINERS, *_GENERATORS)) and not dataclasses.is_dataclass(old)
    if is_refillable and old is not saved and type(old) is type(saved):
        apply(old, capture(saved))
        return old
    return saved


def is_record(value: Any) -> bool:
    """Whether it is a dataclass or a namespace whose fields the app may change."""
    is_open = dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]
    return (
        (is_open or isinstance(value, SimpleNamespace))
        and hasattr(value, "__dict__")
        and not isinstance(value, dict)
    )
