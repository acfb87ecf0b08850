"""Quicker copies of configs. Hydra copies its whole config several times as a run starts."""

import copy
from typing import Any

from dist_runtime.compat import guards, internals

_IMMUTABLE = {bool, int, str, type, type(None), type(Any)}


def speed_up() -> None:
    """Copy each node's metadata directly. `deepcopy` would go by way of pickle's protocol."""
    if guards.check(internals.NODE_METADATA):
        from omegaconf.base import Metadata

        if not (hasattr(Metadata, "__deepcopy__") or hasattr(Metadata, "__slots__")):
            Metadata.__deepcopy__ = _copy  # type: ignore[attr-defined]


def _copy(metadata: object, memo: dict[int, object]) -> object:
    new = object.__new__(type(metadata))
    vars(new).update({name: _copy_field(value, memo) for name, value in vars(metadata).items()})
    return new


def _copy_field(value: object, memo: dict[int, object]) -> object:
    if type(value) in _IMMUTABLE:
        return value
    return value.copy() if isinstance(value, dict) and not value else copy.deepcopy(value, memo)
