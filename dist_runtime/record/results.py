"""A run's return value, on its way from rank 0 to the sweeper."""

import dataclasses
import io
import json
import math
import pickle
import reprlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from dist_runtime.system import files

MAX_SUMMARY = 10_000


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
    """Pickle a run's return value, with its tensors on the CPU."""
    try:
        # By reference first, so that a class from the script is the same class on the login node.
        _ByReference(buffer := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError):
        _ByValue(buffer := io.BytesIO()).dump(value)  # type: ignore[no-untyped-call]
    files.write_bytes(path, buffer.getvalue())


def read_result(path: Path) -> object:
    """Load a run's return value. This runs pickle."""
    return pickle.loads(files.read_bytes(path))


def summarise(value: object) -> object:
    """The value as strict JSON, which shows without torch or the app. A large one becomes a short text."""
    try:
        text = ""
        for piece in json.JSONEncoder(default=_simplify, skipkeys=True).iterencode(value):
            if len(text := text + piece) > MAX_SUMMARY:
                return reprlib.repr(value)
        return json.loads(text, parse_constant=str)
    except Exception:
        return reprlib.repr(value)


def _simplify(value: Any) -> object:
    if hasattr(value, "device_mesh") and hasattr(value, "to_local"):
        value = _whole_of(value)
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) < MAX_SUMMARY:
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) and not isinstance(value, bytes) else str(value)[:200]
