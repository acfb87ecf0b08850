"""The copy in host memory that a background save is written from while training goes on.

It is kept from save to save, since copying into memory that is already there is several times quicker than
allocating it. For tensors on a GPU it is pinned, so that all copies are queued at once and awaited together.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch.utils._pytree import tree_leaves

from dist_runtime.rank.checkpoint.serialisation import serialise
from dist_runtime.rank.checkpoint.snapshot import Snapshot

_ALIGNMENT = 64


class HostBuffer:
    """Copies snapshots into host memory that it keeps."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, torch.Tensor] = {}

    def bytes_lacking(self, snapshot: Snapshot) -> int:
        """How much more memory `hold` would take."""
        own = [
            leaf for leaf in tree_leaves([snapshot.own, snapshot.extras]) if isinstance(leaf, torch.Tensor)
        ]
        new = self._lacking(_live_tensors(snapshot)).values()
        return sum(tensor.numel() * tensor.element_size() for tensor in (*own, *new))

    @torch.no_grad()
    def hold(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot that training no longer changes. The previous one must have been written."""
        live = _live_tensors(snapshot)
        lacking = self._lacking(live)
        self._kept = {key: self._kept[key] for key in live if key not in lacking}
        self._kept |= _allocate_like(lacking)
        for key, tensor in live.items():
            self._kept[key].copy_(tensor, non_blocking=tensor.is_cuda)
        for device in {tensor.device for tensor in live.values() if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        return replace(
            snapshot,
            tensors={index: self._kept[index] for index in snapshot.tensors},
            buffers={
                name: {key: self._kept[name, key] for key in buffers}
                for name, buffers in snapshot.buffers.items()
            },
            own={name: serialise(state, snapshot.gpus_per_rank) for name, state in snapshot.own.items()},
            extras={
                name: serialise(state, snapshot.gpus_per_rank) for name, state in snapshot.extras.items()
            },
        )

    def _lacking(self, live: dict[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        def fits(kept: torch.Tensor | None, tensor: torch.Tensor) -> bool:
            return kept is not None and (kept.shape, kept.dtype) == (tensor.shape, tensor.dtype)

        return {key: tensor for key, tensor in live.items() if not fits(self._kept.get(key), tensor)}


def pack(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Slabs that hold these many bytes: their sizes, and for each of `sizes` a slab and an offset.

    torch rounds each pinned allocation up to a power of two, which for one per tensor would waste up to half.
    """
    aligned = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
    slabs: list[int] = []
    used: list[int] = []
    places, left = [(0, 0)] * len(sizes), sum(aligned)
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        size = aligned[position]
        slab = next(
            (number for number, whole in enumerate(slabs) if used[number] + size <= whole), len(slabs)
        )
        if slab == len(slabs):
            # The largest that what is left would nearly fill, or else the smallest that holds this one.
            slabs.append(1 << max((left * 8 // 7).bit_length() - 1, (size - 1).bit_length()))
            used.append(0)
        places[position] = slab, used[slab]
        used[slab] += size
        left -= size
    return slabs, places


def _live_tensors(snapshot: Snapshot) -> dict[Hashable, torch.Tensor]:
    buffers = (((name, key), each) for name, of in snapshot.buffers.items() for key, each in of.items())
    return dict([*snapshot.tensors.items(), *buffers])


def _allocate_like(tensors: dict[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
    to_pin = {key: tensor for key, tensor in tensors.items() if _can_share_a_slab(tensor)}
    sizes, places = pack([tensor.nbytes for tensor in to_pin.values()])
    slabs = [_pinned_bytes(size).untyped_storage() for size in sizes]
    allocated = {
        key: torch.empty_like(each, device="cpu") for key, each in tensors.items() if key not in to_pin
    }
    for (key, tensor), (slab, offset) in zip(to_pin.items(), places, strict=True):
        # A storage of its own: torch's writer would clone a view, and torch.save write its whole base.
        storage = slabs[slab][offset : offset + tensor.nbytes]
        strides = torch.empty_like(tensor, device="meta").stride()
        allocated[key] = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
            storage, 0, tensor.shape, strides
        )
    return allocated


def _can_share_a_slab(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_quantized
    return tensor.is_cuda and is_plain and tensor.layout == torch.strided and tensor.numel() > 0


def _pinned_bytes(size: int) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # some drivers limit what may be pinned; the copies then block, and still work
        return torch.empty(size, dtype=torch.uint8, device="cpu")
