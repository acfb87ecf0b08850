"""State that has no `state_dict()`: containers, tensors, arrays and random generators, restored in place."""

import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import nn

from dist_runtime.rank.checkpoint import loaders

_CONTAINERS = (dict, list, set, deque)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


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


def capture(value: Any) -> Any:
    """The value as data that pickles. It may share memory with the value."""
    match value:
        case torch.Generator():
            return value.get_state()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state()
        case random.Random():
            return value.getstate()
        case torch.Tensor():
            return value.detach()
        case dict():
            return dict(value)  # a defaultdict's factory need not pickle
    return value


def apply(value: Any, saved: Any) -> None:
    """Put back what `capture` returned, into the same object."""
    match value:
        case torch.Generator() | np.random.RandomState():
            value.set_state(saved)
        case np.random.Generator():
            value.bit_generator.state = saved
        case random.Random():
            value.setstate(saved)
        case torch.Tensor() if (value.shape, value.dtype, value.layout) == (
            saved.shape,
            saved.dtype,
            torch.strided,
        ):
            value.detach().copy_(saved)
        case torch.Tensor():
            value.data = saved.to(value.device)
        case np.ndarray():
            value[...] = saved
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


def _renewed(old: object, saved: object) -> object:
    """The saved item, in the old object where the app may hold that too, as in `losses = stats["losses"]`."""
    if isinstance(old, (*_CONTAINERS, *_GENERATORS)) and type(old) is type(saved):
        apply(old, capture(saved))
        return old
    return saved
