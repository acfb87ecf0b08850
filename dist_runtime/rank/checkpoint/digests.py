"""Summaries of state that are quick to make: checksums, to compare two ranks or runs, and finiteness."""

import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import plain

_COLUMNS = 4093  # a prime, so that rows of a tensor that change places seldom meet the same column
_DEEPEST = 12
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def of_tensor(tensor: torch.Tensor) -> int:
    """A checksum of this rank's part of a tensor. It reads the tensor once, on its own device."""
    if torch.nn.parameter.is_lazy(tensor):
        return 0
    form = f"{tuple(tensor.shape)} {tensor.dtype}".encode()
    if isinstance(tensor, dtensor.DTensor):
        tensor = tensor.to_local()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return of_tensor(sparse.indices()) ^ of_tensor(sparse.values())
    if type(tensor) not in _ORDINARY or tensor.is_meta:
        return zlib.crc32(form)  # a subclass need not give us its bytes
    data = tensor.detach().resolve_conj().reshape(-1)
    data = (data if data.stride(0) == 1 else data.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )
    if whole_rows := len(data) - len(data) % (8 * _COLUMNS):
        head = data[:whole_rows].clone() if data.storage_offset() % 8 else data[:whole_rows]
        sums = head.view(torch.int64).view(-1, _COLUMNS).sum(0)
        data = torch.cat([sums.view(torch.uint8), data[whole_rows:]])
    return zlib.crc32(data.cpu().numpy().data, zlib.crc32(form))


def of_state(name: str, state: object, depth: int = 0) -> Iterator[tuple[str, int]]:
    """The path and the checksum of each tensor and value in some state."""
    parts = _parts(state) if depth < _DEEPEST else None
    if parts is None:
        yield name, _of_leaf(state)
        return
    for key, part in parts.items():
        yield from of_state(f"{name}.{key}", part, depth + 1)


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether this rank's parts of these tensors hold no NaN and no infinity. It copies none of them."""
    for tensor in tensors:
        local = tensor.to_local() if isinstance(tensor, dtensor.DTensor) else tensor
        if (
            type(local) not in _ORDINARY
            or local.layout != torch.strided
            or local.is_meta
            or not local.numel()
        ):
            continue
        local = torch.view_as_real(local.detach().resolve_conj()) if local.is_complex() else local.detach()
        is_float = local.is_floating_point() and local.element_size() > 1  # float8 has no reductions
        if is_float and not all(map(math.isfinite, torch.aminmax(local))):
            return False
    return True


def combine(digests: object) -> int:
    """One checksum for a list of names and checksums."""
    return zlib.crc32(ascii(digests).encode())


def _parts(state: object) -> Mapping[object, object] | None:
    if isinstance(state, Mapping):
        return state
    if isinstance(state, list | tuple | deque):
        return None if all(map(_is_scalar, state)) else dict(enumerate(state))
    if isinstance(state, torch.Tensor) or plain.is_plain(state) or callable(state):
        return None
    return getattr(state, "__dict__", None)


def _of_leaf(value: object) -> int:
    if isinstance(value, torch.Tensor):
        return of_tensor(value)
    if isinstance(value, np.ndarray):
        return combine(value.tolist()) if value.dtype.hasobject else zlib.crc32(value.tobytes())
    if isinstance(value, set | frozenset):
        return combine(sorted(map(ascii, value)))
    if isinstance(value, list | tuple | deque):
        return combine(list(value))
    if plain.is_plain(value) and not isinstance(value, dict):
        return combine(list(of_state("", plain.capture(value))))
    return combine(value if _is_scalar(value) else type(value).__name__)  # its text may hold its address


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, int | float | complex | str | bytes | np.generic)
