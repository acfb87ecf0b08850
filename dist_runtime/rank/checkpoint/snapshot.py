"""This rank's share of one save."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint.entries import Own, Shared, Tensors
from dist_runtime.rank.checkpoint.serialisation import serialise


@dataclass(frozen=True)
class Snapshot:
    """All that one rank writes into one checkpoint."""

    plan: SavePlan  # where this rank's tensors lie in the whole
    tensors: dict[MetadataIndex, torch.Tensor]  # one for each item of the plan
    all_keys: set[str]  # of the tensors that some rank must write
    shared: dict[str, bytes]  # what modules and optimizers hold besides tensors; on rank 0 only
    own: dict[str, object]
    buffers: dict[str, Tensors]  # rank 0's are among the tensors
    loop: object = None  # the epoch loop's place, and the random state
    gpus_per_rank: int = 0


@torch.no_grad()
def take(shared: Mapping[str, Shared], own: Mapping[str, Own], rank: int, world_size: int) -> Snapshot:
    """Gather this rank's share of the entries. The tensors and its own state are still the live ones."""
    parts = {name: entry.split() for name, entry in shared.items()}
    buffers = {name: entry.buffers() for name, entry in shared.items()}
    everything = {(name, key): tensor for name in parts for key, tensor in parts[name][0].items()}
    # Rank 0's buffers are the ones that DDP would broadcast.
    replicated = {
        (name, key): tensor.nbytes
        for (name, key), tensor in everything.items()
        if not isinstance(tensor, dtensor.DTensor) and key not in buffers[name]
    }
    writers = share_out(replicated, world_size)
    share: dict[str, Tensors] = {}
    for (name, key), tensor in everything.items():
        if isinstance(tensor, dtensor.DTensor):
            is_ours = _is_first_replica(tensor)
        else:
            is_ours = writers.get((name, key), 0) == rank
        if is_ours:
            share.setdefault(name, {})[key] = tensor
    planner = DefaultSavePlanner()
    planner.set_up_planner(state_dict=dict(share), is_coordinator=False)
    plan = planner.create_local_plan()
    return Snapshot(
        plan=plan,
        tensors={item.index: planner.lookup_object(item.index) for item in plan.items},
        all_keys={f"{name}.{key}" for name, key in everything},
        shared={name: serialise(rest).data for name, (_, rest) in parts.items() if rank == 0},
        own={name: entry.capture() for name, entry in own.items()},
        buffers=buffers if rank else {},
    )


def share_out(sizes: Mapping[tuple[str, str], int], world_size: int) -> dict[tuple[str, str], int]:
    """One writer for each tensor, the same on every rank, with about equal loads."""
    loads = [(0, rank) for rank in range(world_size)]
    writers = {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, writers[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], writers[key]))
    return writers


def _is_first_replica(tensor: dtensor.DTensor) -> bool:
    place = tensor.device_mesh.get_coordinate()
    return place is not None and not any(
        index for index, how in zip(place, tensor.placements, strict=True) if how.is_replicate()
    )
