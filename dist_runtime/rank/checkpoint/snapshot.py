"""This rank's share of one save."""

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import digests
from dist_runtime.rank.checkpoint.entries import Entries
from dist_runtime.rank.checkpoint.serialisation import serialise
from dist_runtime.rank.checkpoint.shared import Parts, Tensors


@dataclass(frozen=True)
class Snapshot:
    """All that one rank writes into one checkpoint."""

    plan: SavePlan  # where this rank's tensors lie in the whole
    tensors: dict[MetadataIndex, torch.Tensor]  # one for each item of the plan
    all_keys: set[str]  # of the tensors that some rank must write
    shared: dict[str, bytes]  # what modules and optimizers hold besides tensors; on rank 0 only
    own: dict[str, object]
    own_with_weights: set[str]  # the names of the modules and optimizers among them
    buffers: dict[str, Tensors]  # rank 0's are among the tensors
    extras: dict[str, object]  # the rank's further state, such as its pending gradients
    weights: set[str]  # the keys of those tensors that are parameters
    own_weights: list[torch.Tensor]  # the trained parameters that are not among the tensors
    has_bad_weights: bool = False  # some that `own_weights` no longer lists were NaN or infinite
    loop: object = None  # the epoch loop's place, and the random state
    gpus_per_rank: int = 0

    def is_finite(self) -> bool:
        """Whether none of its weights is NaN or infinite."""
        shared = (tensor for index, tensor in self.tensors.items() if index.fqn in self.weights)
        return not self.has_bad_weights and digests.are_finite([*self.own_weights, *shared])


@torch.no_grad()
def take(
    entries: Entries, parts: Mapping[str, Parts], differing: Collection[str], rank: int, world_size: int
) -> Snapshot:
    """Gather this rank's share of the entries. The tensors and its own state are still the live ones.

    Of an entry that differs by rank, rank 0's is the one that others may load. The other ranks keep their
    own.
    """
    kept = {name: each for name, each in parts.items() if name in differing and (rank or each.has_dtensors)}
    common = {name: each for name, each in parts.items() if name not in kept}
    planner = DefaultSavePlanner()
    planner.set_up_planner(state_dict=dict(_share(common, differing, rank, world_size)), is_coordinator=False)
    plan = planner.create_local_plan()
    all_keys = {f"{name}.{key}" for name, each in common.items() for key in each.tensors}
    parameters = entries.parameters()
    return Snapshot(
        plan=plan,
        tensors={item.index: planner.lookup_object(item.index) for item in plan.items},
        all_keys=all_keys,
        shared={name: serialise(each.rest).data for name, each in common.items() if rank == 0},
        own={name: entry.capture() for name, entry in entries.own.items()},
        own_with_weights={name for name, entry in entries.own.items() if entry.has_weights},
        buffers={name: each.buffers for name, each in common.items() if rank},
        extras={
            "differing": {name: (each.tensors, each.rest) for name, each in kept.items()},
            "differing_names": list(differing),
        },
        weights=all_keys & parameters.keys(),
        own_weights=[each for key, each in parameters.items() if key not in all_keys and each.requires_grad],
    )


def _share(
    parts: Mapping[str, Parts], differing: Collection[str], rank: int, world_size: int
) -> dict[str, Tensors]:
    """The tensors that this rank writes."""
    everything = {(name, key): tensor for name, each in parts.items() for key, tensor in each.tensors.items()}
    # Rank 0 writes the others. Its buffers are the ones that DDP would broadcast.
    replicated = {
        (name, key): tensor.nbytes
        for (name, key), tensor in everything.items()
        if not (isinstance(tensor, dtensor.DTensor) or key in parts[name].buffers or name in differing)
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
    return share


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
