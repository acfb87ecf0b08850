"""This rank's share of one save, and the kept buffer that lets training go on while it is written."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch.distributed.tensor import DTensor

from dist_runtime.rank.checkpoint.entries import Own, Shared, Tensors, serialise


@dataclass(frozen=True)
class Snapshot:
    step: int
    tensors: dict[str, Tensors]  # those that this rank writes
    all_keys: set[str]  # of the tensors that some rank must write
    shared: dict[str, bytes]  # what modules and optimizers hold besides tensors; on rank 0 only
    own: dict[str, bytes]
    buffers: bytes
    loop: bytes = b""  # the epoch loop's place, and the random state


def take(
    step: int, shared: Mapping[str, Shared], own: Mapping[str, Own], rank: int, world_size: int
) -> Snapshot:
    """The tensors are still the live ones."""
    parts = {name: entry.split() for name, entry in shared.items()}
    buffers = {name: entry.buffers() for name, entry in shared.items()}
    everything = {(name, key): tensor for name in parts for key, tensor in parts[name][0].items()}
    # Rank 0's buffers are the ones that DDP would broadcast.
    replicated = {
        (name, key): tensor.nbytes
        for (name, key), tensor in everything.items()
        if not isinstance(tensor, DTensor) and key not in buffers[name]
    }
    writers = share_out(replicated, world_size)
    tensors: dict[str, Tensors] = {}
    for (name, key), tensor in everything.items():
        if _is_first_replica(tensor) if isinstance(tensor, DTensor) else writers.get((name, key), 0) == rank:
            tensors.setdefault(name, {})[key] = tensor
    return Snapshot(
        step=step,
        tensors=tensors,
        all_keys={f"{name}.{key}" for name, key in everything},
        shared={name: serialise(rest) for name, (_, rest) in parts.items() if rank == 0},
        own={name: serialise(entry.capture()) for name, entry in own.items()},
        buffers=serialise(buffers if rank else {}),
    )


def share_out(sizes: Mapping[tuple[str, str], int], world_size: int) -> dict[tuple[str, str], int]:
    """One writer for each tensor, the same on every rank, with about equal loads."""
    loads = [(0, rank) for rank in range(world_size)]
    writers = {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, writers[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], writers[key]))
    return writers


class KeptBuffer:
    """Copying into memory that is already there is several times quicker than allocating it."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensors] = {}

    def bytes_lacking(self, snapshot: Snapshot) -> int:
        return sum(
            _local(tensor).nbytes
            for name, tensors in snapshot.tensors.items()
            for key, tensor in tensors.items()
            if self._match(name, key, tensor) is None
        )

    @torch.no_grad()
    def hold(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot that training no longer changes. The previous one must have been written."""
        self._kept = {
            name: {key: self._copy(name, key, tensor) for key, tensor in tensors.items()}
            for name, tensors in snapshot.tensors.items()
        }
        return replace(snapshot, tensors=self._kept)

    def _copy(self, name: str, key: str, tensor: torch.Tensor) -> torch.Tensor:
        kept = self._match(name, key, tensor)
        if kept is None:
            return tensor.detach().to("cpu", copy=True)
        _local(kept).copy_(_local(tensor))
        return kept

    def _match(self, name: str, key: str, tensor: torch.Tensor) -> torch.Tensor | None:
        kept = self._kept.get(name, {}).get(key)
        return kept if kept is not None and _form(kept) == _form(tensor) else None


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, _local(tensor).shape, tensor.dtype, isinstance(tensor, DTensor)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _is_first_replica(tensor: DTensor) -> bool:
    place = tensor.device_mesh.get_coordinate()
    return place is not None and not any(
        index for index, how in zip(place, tensor.placements, strict=True) if how.is_replicate()
    )
