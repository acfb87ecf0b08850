"""A run's return value, on its way from rank 0 to the sweeper."""

import io
import pickle
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from dist_runtime.record import files


class _TensorsOnCpu(pickle.Pickler):
    """The login node has no GPU to load a tensor onto."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor:
            return value.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return NotImplemented


def write_result(path: Path, value: object) -> None:
    buffer = io.BytesIO()
    try:
        # By reference first, so that a class from the script is the same class on the login node.
        _TensorsOnCpu(buffer).dump(value)
        data = buffer.getvalue()
    except (pickle.PicklingError, AttributeError):
        data = cloudpickle.dumps(value)
    files.write_bytes(path, data)


def read_result(path: Path) -> object:
    return pickle.loads(files.read_bytes(path))


def holds_a_value(path: Path) -> bool:
    return files.read_bytes(path) != pickle.dumps(None)
