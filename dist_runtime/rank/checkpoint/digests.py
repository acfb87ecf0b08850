"""Summaries of state that are quick to make: checksums, to compare two ranks or runs, and finiteness."""

import functools
import math
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import plain

_COLUMNS = 4093  # a prime, so that rows of a tensor that change places seldom meet the same column
_DEEPEST = 12
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


def of_tensors(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A checksum of this rank's part of each tensor.

    Each is read once, on its own device, and the host waits once for each device.
    """
    sums = [_sum_of(tensor) for tensor in tensors]
    found: dict[torch.device, Iterator[int]] = {}
    for device in {each.device for each in sums}:
        stacked = torch.stack([each for each in sums if each.device == device])
        on_host = stacked.to("cpu", non_blocking=stacked.is_cuda)
        if stacked.is_cuda:
            torch.cuda.current_stream(device).synchronize()
        found[device] = iter(on_host.tolist())
    forms = (None if is_lazy(tensor) else (tuple(tensor.shape), tensor.dtype) for tensor in tensors)
    return [combine((form, next(found[each.device]))) for form, each in zip(forms, sums, strict=True)]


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


def _sum_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bytes as one number, on its device."""
    if isinstance(tensor, dtensor.DTensor):
        tensor = tensor.to_local()
    if type(tensor) not in _ORDINARY or tensor.is_meta:  # a subclass need not give us its bytes
        return torch.zeros((), dtype=torch.int64, device="cpu")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return _sum_of(sparse.indices()) ^ _sum_of(sparse.values())
    flat = tensor.detach().resolve_conj().reshape(-1)
    data = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )
    whole_rows = len(data) - len(data) % (8 * _COLUMNS)
    words = torch.cat([data[whole_rows:], data.new_zeros(8 - len(data) % 8)]).view(torch.int64)
    if whole_rows:
        head = data[:whole_rows].clone() if data.storage_offset() % 8 else data[:whole_rows]
        words = torch.cat([head.view(torch.int64).view(-1, _COLUMNS).sum(0), words])
    return (_mixed(words) * _weights(tensor.device)[: len(words)]).sum()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    """An odd number for each place, so that the order of the words counts."""
    return _mixed(torch.arange(1, 2 * _COLUMNS + 2, device=device) * 0x2545F4914F6CDD1D) | 1


def _mixed(words: torch.Tensor) -> torch.Tensor:
    return words ^ (words >> 29)  # or two changed top bits would cancel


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
        return of_tensors([value])[0]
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
