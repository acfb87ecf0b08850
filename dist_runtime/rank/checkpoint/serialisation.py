"""State as the bytes of `torch.save`, and back onto this rank's devices."""

import hashlib
import io
import os
import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, BinaryIO

import torch

# While we save: the rank's number of GPUs, and by address the device that each staged tensor came from.
_saving: ContextVar[tuple[int, dict[int, torch.device]]] = ContextVar("saving")


@dataclass(frozen=True)
class Serialised:
    """What `torch.save` has made of some state."""

    data: bytes


@dataclass(frozen=True)
class Staged:
    """A copy of some state in host memory. It is saved as the same bytes as the original."""

    state: object
    origins: list[tuple[torch.Tensor, torch.device]]  # each of its tensors, and where the original was


def serialise(state: object, gpus_per_rank: int = 0) -> Serialised:
    """`torch.save` into memory."""
    buffer = io.BytesIO()
    _save(state, buffer, gpus_per_rank)
    return Serialised(buffer.getvalue())


def check(state: object) -> None:
    """Raise what saving this state would."""
    with open(os.devnull, "wb") as nowhere:
        torch.save(state, nowhere)


def load(file: BinaryIO, devices: Sequence[torch.device]) -> Any:
    """`torch.load`, with what was on a GPU put on the matching one of `devices`.

    The GPU that it was saved from may now be another rank's, or absent.
    """
    return torch.load(file, map_location=_OntoOwnDevices(devices), weights_only=False)


class _OntoOwnDevices(dict[str, str]):
    """A `map_location`. It is a dict, because torch refuses a function for a DTensor and its like."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices

    def get(self, location: Any, default: Any = None) -> Any:
        if not str(location).startswith("cuda"):
            return default
        # A rank's GPUs are consecutive, and the first one's number is a multiple of their count.
        device = self._devices[(torch.device(location).index or 0) % len(self._devices)]
        return str(device) if isinstance(location, str) else device


def stream_rank_file(
    file: BinaryIO, own: Mapping[str, object], gpus_per_rank: int, **others: object
) -> dict[str, str]:
    """Write the pickle of `{"own": own, **others}` with each state serialised. Returns the digests of `own`.

    `pickle.dump` would need all of those bytes in memory at once. This holds one tensor at a time.
    """
    digests = {}
    file.write(pickle.PROTO + bytes([4]) + pickle.EMPTY_DICT)
    with _item(file, "own"):
        file.write(pickle.EMPTY_DICT)
        for name, state in own.items():
            with _item(file, name), _as_bytes(file):
                _save(state, hashing := _HashingWriter(file), gpus_per_rank)
            digests[name] = hashing.hash.hexdigest()
    for name, state in others.items():
        with _item(file, name), _as_bytes(file):
            _save(state, file, gpus_per_rank)
    file.write(pickle.STOP)
    return digests


def _save(state: object, file: Any, gpus_per_rank: int) -> None:
    """`torch.save` with the rank's GPUs numbered from 0, so that equal state has equal bytes on all ranks."""
    if isinstance(state, Serialised):
        file.write(state.data)
        return
    staged = state if isinstance(state, Staged) else Staged(state, [])
    token = _saving.set((gpus_per_rank, {tensor.data_ptr(): device for tensor, device in staged.origins}))
    try:
        torch.save(staged.state, file)
    finally:
        _saving.reset(token)


def _tag_by_own_number(storage: Any) -> str | None:
    count, origins = _saving.get((0, {}))  # the app's own calls are left alone
    device = origins.get(storage.data_ptr(), storage.device) if origins else storage.device
    if device.type == "cuda" and count:
        return f"cuda:{device.index % count}"
    return None if device == storage.device else str(device)


torch.serialization.register_package(9, _tag_by_own_number, lambda *_: None)  # before all of torch's


@contextmanager
def _item(file: BinaryIO, key: str) -> Iterator[None]:
    """What is written inside becomes the value of `key` in the open dict."""
    encoded = key.encode(errors="surrogatepass")
    file.write(pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded)
    yield
    file.write(pickle.SETITEM)


@contextmanager
def _as_bytes(file: BinaryIO) -> Iterator[None]:
    """What is written inside becomes one `bytes` of the pickle."""
    file.write(pickle.BINBYTES8 + bytes(8))  # the length, which is known only afterwards
    start = file.tell()
    yield
    length = file.tell() - start
    file.seek(start - 8)
    file.write(struct.pack("<Q", length))
    file.seek(0, os.SEEK_END)


class _HashingWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.flush = file, hashlib.sha256(), file.flush

    def write(self, data: bytes) -> int:
        self.hash.update(data)
        return self._file.write(data)
