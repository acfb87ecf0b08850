"""Writes a `Checkpointer`'s snapshot in the format that docs/checkpoints.md describes."""

import contextlib
import os
import pickle
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter
from torch.distributed.checkpoint.planner import WriteItem

from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import integrity, serialisation
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.drafts import Save, Written
from dist_runtime.rank.checkpoint.snapshot import Snapshot

SHARED_FILE = "shared.pkl"

_MOST_COPIED_PER_FILE = 192 * 2**20  # with the allocator's slack, under the 256 MiB that a save may add


def rank_file(rank: int) -> str:
    """The name of the file that holds a rank's own state."""
    return f"rank-{rank}.pkl"


def save_of(snapshot: Snapshot, collective: StoreCollective, *, in_background: bool) -> Save:
    """The `Save` that writes this rank's snapshot."""
    return Save(
        write=lambda draft: write_share(snapshot, draft, collective.rank),
        complete=lambda draft: complete(snapshot, draft, collective.world_size),
        in_background=in_background,
    )


def write_share(snapshot: Snapshot, draft: Path, rank: int) -> Written:
    """Write this rank's files, and make their checksums.

    This is what `dcp.save` does on each rank. We make its two exchanges through files, not collectives.
    """
    planner, writer = _FromSnapshot(snapshot), _writer(draft)
    # A plan's files are named by its position.
    plan = writer.prepare_global_plan([snapshot.plan] * (rank + 1))[rank]
    results = []
    for number, items in enumerate(_items_by_file(snapshot)):
        prefix = plan.storage_data.prefix + (f"{number}_" if number else "")
        part = replace(plan, items=items, storage_data=replace(plan.storage_data, prefix=prefix))
        results += writer.write_data(part, planner).wait()
    _dump(draft / f"plan-{rank}", (snapshot.plan, results))
    with _synced(draft / rank_file(rank)) as file:
        others = {"buffers": snapshot.buffers, "loop": snapshot.loop, **snapshot.extras}
        own = serialisation.stream_rank_file(file, snapshot.own, snapshot.gpus_per_rank, **others)
    names = {rank_file(rank), *(result.storage_data.relative_path for result in results)}
    return Written(
        is_finite=snapshot.is_finite(),
        checksums=integrity.checksums(draft, (draft / name for name in names)),
        digests=own,
    )


class _FromSnapshot(DefaultSavePlanner):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._tensors = snapshot.tensors

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return self._tensors[write_item.index]


def _items_by_file(snapshot: Snapshot) -> list[list[WriteItem]]:
    """Divide the tensors among files, to bound the memory that writing takes.

    torch's writer copies each tensor that is on a GPU or is a view, and keeps them until the file ends.
    """
    files: list[list[WriteItem]] = [[]]
    copied = 0
    for item in snapshot.plan.items:
        tensor = snapshot.tensors[item.index]
        is_written_in_place = tensor.is_cpu and tensor.untyped_storage().nbytes() == tensor.nbytes
        size = 0 if is_written_in_place else tensor.nbytes
        if copied and size and copied + size > _MOST_COPIED_PER_FILE:
            files.append([])
            copied = 0
        files[-1].append(item)
        copied += size
    return files


def complete(snapshot: Snapshot, draft: Path, world_size: int) -> None:
    """Write the files that all ranks share."""
    _write_metadata(snapshot, draft, world_size)
    _dump(draft / SHARED_FILE, snapshot.shared)


def _write_metadata(snapshot: Snapshot, draft: Path, world_size: int) -> None:
    paths = [draft / f"plan-{rank}" for rank in range(world_size)]
    plans, results = zip(*(pickle.loads(path.read_bytes()) for path in paths), strict=True)
    _, metadata = DefaultSavePlanner().create_global_plan(list(plans))
    if odd := snapshot.all_keys ^ metadata.state_dict_metadata.keys():
        raise CheckpointError(
            f"the ranks do not all have {min(odd)}. "
            "Name modules and optimizers that differ by rank in per_rank"
        )
    _writer(draft).finish(metadata, list(results))
    for path in paths:
        path.unlink()


def _writer(draft: Path) -> FileSystemWriter:
    # With copy-ahead it would use a CUDA stream, and from a new thread that is one on GPU 0.
    return FileSystemWriter(draft, per_thread_copy_ahead=0)


def _dump(path: Path, value: object) -> None:
    with _synced(path) as file:
        pickle.dump(value, file)


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
