"""Finds the shared entries that are not the same on all ranks, so that no save mixes two ranks' tensors."""

from collections import defaultdict
from collections.abc import Mapping

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import digests
from dist_runtime.rank.checkpoint.shared import Parts

Fingerprint = dict[str, int]  # ranks that have the same key must have the same value


def fingerprint(parts: Parts, world_size: int) -> Fingerprint:
    """Checksums of what this rank holds of an entry and other ranks should hold too. Buffers may differ."""
    replicated = list(digests.of_state("", parts.rest))
    shards = defaultdict(list)
    for key, tensor in parts.tensors.items():
        if not isinstance(tensor, dtensor.DTensor):
            replicated.append((key, 0 if key in parts.buffers else digests.of_tensor(tensor)))
            continue
        replicated.append((key, digests.combine(tensor.shape)))
        mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
        is_all_shards = mesh.size() == world_size and all(how.is_shard() for how in tensor.placements)
        if place is not None and not is_all_shards:
            shard = [
                None if how.is_replicate() else at for at, how in zip(place, tensor.placements, strict=True)
            ]
            shards[f"{mesh.shape} {tensor.placements} {shard}"].append((key, digests.of_tensor(tensor)))
    return {key: digests.combine(each) for key, each in {"": replicated, **shards}.items()}


def differing(by_rank: list[Mapping[str, Fingerprint]]) -> list[str]:
    """The entries whose fingerprints disagree."""
    found = defaultdict(set)
    for fingerprints in by_rank:
        for name, each in fingerprints.items():
            for key, checksum in each.items():
                found[name, key].add(checksum)
    names = {name for (name, _), checksums in found.items() if len(checksums) > 1}
    return sorted(names | {name for name, _ in found if not all(name in each for each in by_rank)})
