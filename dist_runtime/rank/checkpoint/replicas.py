"""Finds the shared entries that are not the same on all ranks, so that no save mixes two ranks' tensors."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import digests
from dist_runtime.rank.checkpoint.shared import Parts

Fingerprint = dict[str, int]  # ranks that have the same key must have the same value


def fingerprints(entries: Mapping[str, Parts], world_size: int) -> dict[str, Fingerprint]:
    """Checksums of what this rank holds of each entry and other ranks should hold too. Buffers may differ."""
    compared = [
        (name, holders, key, tensor)
        for name, parts in entries.items()
        for key, tensor in parts.tensors.items()
        if key not in parts.buffers and (holders := _holders(tensor, world_size)) is not None
    ]
    found: dict[str, defaultdict[str, list[object]]] = {name: defaultdict(list) for name in entries}
    for name, parts in entries.items():
        shapes = [(key, tuple(each.shape)) for key, each in parts.tensors.items()]
        found[name][""] += [*digests.of_state("", parts.rest), shapes]
    checksums = digests.of_tensors([tensor for *_, tensor in compared])
    for (name, holders, key, _), checksum in zip(compared, checksums, strict=True):
        found[name][holders].append((key, checksum))
    return {name: {key: digests.combine(each) for key, each in of.items()} for name, of in found.items()}


def _holders(tensor: torch.Tensor, world_size: int) -> str | None:
    """A name for the ranks that should hold the same part of a tensor as this one. None if no other does."""
    if not isinstance(tensor, dtensor.DTensor):
        return ""
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    if place is None or (mesh.size() == world_size and all(how.is_shard() for how in tensor.placements)):
        return None
    shard = [None if how.is_replicate() else at for at, how in zip(place, tensor.placements, strict=True)]
    return f"{mesh.shape} {tensor.placements} {shard}"


def differing(by_rank: list[Mapping[str, Fingerprint]]) -> list[str]:
    """The entries whose fingerprints disagree."""
    found = defaultdict(set)
    for of_rank in by_rank:
        for name, each in of_rank.items():
            for key, checksum in each.items():
                found[name, key].add(checksum)
    names = {name for (name, _), checksums in found.items() if len(checksums) > 1}
    return sorted(names | {name for name, _ in found if not all(name in each for each in by_rank)})
