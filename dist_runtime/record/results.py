"""A run's return value, on its way from rank 0 to the sweeper."""

import contextlib
import dataclasses
import io
import itertools
import json
import math
import pickle
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from dist_runtime.system import files

MAX_SUMMARY = 10_000

_PER_ENTRY = 50  # characters, as about a key and a number take


class _ByReference(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_on_cpu(value) or NotImplemented


class _ByValue(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _reduce_on_cpu(value) or super().reducer_override(value)  # type: ignore[no-untyped-call]


def _reduce_on_cpu(value: Any) -> Any:
    """Reduce a tensor so that it loads on the login node, which has no GPU. None for other values."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor) or type(value) is torch.nn.Parameter:
        return None  # a Parameter's data comes here next
    if hasattr(value, "device_mesh"):
        value = _whole_of(value)
    elif type(value) is not torch.Tensor and not value.is_cuda:
        return None
    return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _whole_of(dtensor: Any) -> Any:
    """A replicated DTensor's data. Only rank 0 is here, so no collective can gather a sharded one."""
    if dtensor.device_mesh.size() > 1 and not all(how.is_replicate() for how in dtensor.placements):
        raise ValueError(
            "it holds a DTensor of which rank 0 has only a part; call its full_tensor() on all ranks"
        )
    return dtensor.to_local()


def write_result(path: Path, value: object) -> None:
    """Store a run's return value."""
    files.write_bytes(path, pickled(value))


def pickled(value: object) -> bytes:
    """A value's pickle for another of the app's processes, with its tensors on the CPU."""
    try:
        # By reference first, so that a class from the script is the same class on the login node.
        _ByReference(buffer := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError):
        _ByValue(buffer := io.BytesIO()).dump(value)  # type: ignore[no-untyped-call]
    return buffer.getvalue()


def read_result(path: Path) -> object:
    """Load a run's return value. This runs pickle."""
    return pickle.loads(files.read_bytes(path))


def summarise(value: object, most: int = MAX_SUMMARY) -> object:
    """The value as strict JSON, which shows without torch or the app.

    Past `most` characters it becomes a short text. Of a dict, only its large values do, if that is enough.
    """
    with contextlib.suppress(Exception):
        return _as_json(value, most)
    with contextlib.suppress(Exception):
        if isinstance(value, Mapping) and len(value) < most // _PER_ENTRY:
            return _as_json(
                {key: summarise(each, most // len(value) // 2) for key, each in value.items()}, most
            )
    return reprlib.repr(value)


def _as_json(value: object, most: int) -> object:
    if len(text := json.dumps(_simplify(value, itertools.count()))) > most:
        raise OverflowError
    return json.loads(text, parse_constant=str)


def _simplify(value: Any, counter: Iterator[int]) -> object:
    """The value in JSON's types. Raises OverflowError once it is sure to be too long."""
    if next(counter) > MAX_SUMMARY:
        raise OverflowError
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "device_mesh") and hasattr(value, "to_local"):
        value = _whole_of(value)
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) < MAX_SUMMARY:
        return _simplify(value.tolist(), counter)
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_as_key(_simplify(key, counter)): _simplify(each, counter) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_simplify(each, counter) for each in value]
    return str(value)[:200]


def _as_key(value: object) -> object:
    """What JSON takes as a key. A tuple becomes the text that Python prints for it."""
    return str(tuple(value)) if isinstance(value, list | dict) else value
