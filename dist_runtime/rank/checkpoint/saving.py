"""Writing one checkpoint: every rank writes its files into a draft, and then rank 0 commits it."""

import hashlib
import os
import pickle
from pathlib import Path

from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter

from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint.peers import Peers
from dist_runtime.rank.checkpoint.shelf import Shelf
from dist_runtime.rank.checkpoint.snapshot import Snapshot

SHARED_FILE = "shared.pkl"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pkl"


def save(snapshot: Snapshot, shelf: Shelf, draft: Path, keep: int, peers: Peers) -> None:
    """Raises CheckpointError on every rank unless the checkpoint is committed."""
    try:
        peers.together(
            f"Saving step {snapshot.step} in {shelf.path}",
            each=lambda: _write_share(snapshot, draft, peers.rank),
            then=lambda digests: _commit(snapshot, shelf, draft, keep, digests),
            answer=type(None),
        )
    except CheckpointError:
        if peers.rank == 0:
            shelf.sweep_up()  # a full disk needs the room back
        raise


def _write_share(snapshot: Snapshot, draft: Path, rank: int) -> dict[str, str]:
    """What `dcp.save` does on each rank. We make its two exchanges through files, not collectives."""
    draft.mkdir(parents=True, exist_ok=True)
    planner, writer = DefaultSavePlanner(), _writer(draft)
    planner.set_up_planner(state_dict=dict(snapshot.tensors), is_coordinator=False)
    plan = planner.create_local_plan()
    numbered = writer.prepare_global_plan([plan] * (rank + 1))[rank]  # its files are named by its position
    results = writer.write_data(numbered, planner).wait()
    _dump(draft / f"plan-{rank}", (plan, results))
    _dump(draft / rank_file(rank), {"own": snapshot.own, "buffers": snapshot.buffers, "loop": snapshot.loop})
    return {name: hashlib.sha256(data).hexdigest() for name, data in snapshot.own.items()}


def _commit(snapshot: Snapshot, shelf: Shelf, draft: Path, keep: int, digests: list[dict[str, str]]) -> None:
    shelf.refuse_later(snapshot.step)
    _write_metadata(snapshot, draft, len(digests))
    _dump(draft / SHARED_FILE, snapshot.shared)
    alike = [name for name in snapshot.own if len({of_rank.get(name) for of_rank in digests}) == 1]
    shelf.commit(draft, snapshot.step, len(digests), alike)
    shelf.prune(keep)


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
    with path.open("wb") as file:
        pickle.dump(value, file)
        file.flush()
        os.fsync(file.fileno())
