"""Reading the newest checkpoint that every rank can read."""

import contextlib
import errno
import io
import logging
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from dist_runtime.errors import CheckpointError
from dist_runtime.protocol import failure_kinds
from dist_runtime.rank.checkpoint import directory, serialisation
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory, Damaged
from dist_runtime.rank.checkpoint.entries import Own, Shared, Stored, Tensors
from dist_runtime.rank.checkpoint.saving import SHARED_FILE, rank_file

log = logging.getLogger(__name__)

_PASSING = {errno.ESTALE, errno.EACCES, errno.EMFILE, errno.ENOMEM, errno.ETIMEDOUT}


@dataclass(frozen=True)
class Restored:
    """What a checkpoint holds besides the app's entries."""

    step: int
    place: dict[str, Any]  # in the epoch loop
    random_state: dict[str, Any] | None  # None if the number of ranks has changed


class Restorer:
    """Loads a checkpoint into the app's entries. Every rank makes one."""

    def __init__(
        self,
        directory: CheckpointDirectory,
        shared: Mapping[str, Shared],
        own: Mapping[str, Own],
        collective: StoreCollective,
        devices: Sequence[torch.device],
    ) -> None:
        self._directory, self._shared, self._own = directory, shared, own
        self._collective, self._devices = collective, devices
        self._restored: Restored | None = None

    def restore(self) -> Restored | None:
        """Load the newest checkpoint that is not damaged. None if there has never been one."""
        doing = f"Restoring from {self._directory.path}"
        names = self._collective.together(doing, lambda: None, lambda _: self._list(), list[str])
        damage: dict[Path, str] = {}
        for checkpoint in (self._directory.path / name for name in names):
            if problem := self._try(checkpoint):
                damage[checkpoint] = problem
                continue
            if self._collective.rank == 0:
                self._directory.pass_over(damage)
                log.info("Resuming at step %d from %s", directory.step_of(checkpoint), checkpoint)
            return self._restored
        if damage:
            raise self._directory.unreadable(damage)
        return None

    def _list(self) -> list[str]:
        if directory.is_checkpoint(self._directory.path):
            raise CheckpointError("that is one checkpoint. Pass the folder above it as directory")
        return [path.name for path in self._directory.newest_first()]

    def _try(self, checkpoint: Path) -> str:
        """Load a checkpoint on all ranks. Returns the damage that any of them found."""

        def load() -> str:
            try:
                self._restored = self._load(checkpoint)
            except Damaged as damaged:
                return str(damaged)
            return ""

        return self._collective.together(
            f"Restoring {checkpoint}", load, lambda found: max(found, key=bool), str
        )

    def _load(self, checkpoint: Path) -> Restored:
        manifest = directory.read_manifest(checkpoint)
        if self._collective.rank == 0:
            directory.check_whole(checkpoint)
        is_same_world = manifest.world_size == self._collective.world_size
        with _reading():
            reader = FileSystemReader(checkpoint)
            metadata = reader.read_metadata()
            shared = pickle.loads((checkpoint / SHARED_FILE).read_bytes())
            mine = pickle.loads(
                (checkpoint / rank_file(self._collective.rank if is_same_world else 0)).read_bytes()
            )
        if absent := (self._shared.keys() - shared.keys()) | (self._own.keys() - mine["own"].keys()):
            raise CheckpointError(
                f"it has no {min(absent)!r} of this kind, only {sorted([*shared, *mine['own']])}. "
                "Resume with the same state and per_rank, or use another directory"
            )
        followers = [
            name
            for name, entry in self._own.items()
            if is_same_world or (entry.may_follow and name in manifest.alike)
        ]
        rests = {name: self._deserialise(shared[name]) for name in self._shared}
        own = {name: self._deserialise(mine["own"][name]) for name in followers}
        buffers, loop = self._deserialise(mine["buffers"]), self._deserialise(mine["loop"])
        tensors = {name: self._targets(name, metadata, rests[name]) for name in self._shared}
        _read_tensors(reader, metadata, tensors)
        for name, entry in self._shared.items():
            entry.apply(tensors[name] | buffers.get(name, {}), rests[name])
        for name in followers:
            self._own[name].apply(own[name])
        if not is_same_world and self._collective.rank == 0:
            self._name_what_is_left(manifest.world_size, followers, loop["place"])
        return Restored(manifest.step, loop["place"], loop["random"] if is_same_world else None)

    def _targets(self, name: str, metadata: Metadata, rest: Any) -> Tensors:
        stored: Stored = {
            key.removeprefix(f"{name}."): entry
            for key, entry in metadata.state_dict_metadata.items()
            if key.startswith(f"{name}.") and isinstance(entry, TensorStorageMetadata)
        }
        try:
            return self._shared[name].targets(stored, rest)
        except CheckpointError as error:
            raise CheckpointError(
                f"in {name!r}, {error}. Resume the same model, or use another directory"
            ) from None

    def _deserialise(self, data: bytes) -> Any:
        try:
            return serialisation.load(io.BytesIO(data), self._devices)
        except Exception:
            # Unpickling runs the app's code and fills a GPU, so only the archive's checksums prove damage.
            with _reading():
                if broken := zipfile.ZipFile(io.BytesIO(data)).testzip():
                    raise zipfile.BadZipFile(f"{broken} fails its checksum") from None
            raise

    def _name_what_is_left(self, saved_by: int, followers: list[str], place: dict[str, Any]) -> None:
        left = [*(repr(name) for name in self._own if name not in followers), "the random state"]
        if place["batches"]:
            left.append(f"the place in epoch {place['epoch']}, which starts again")
        log.warning(
            "The checkpoint was saved by %d ranks, and there are %d now. Not restored: %s.",
            *(saved_by, self._collective.world_size, ", ".join(left)),
        )


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Turns an error into `Damaged`, unless it points to the machine, the GPU or the code that reads."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError, ImportError, AttributeError, TypeError, NotImplementedError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in _PASSING or failure_kinds.is_from_a_gpu(error):
            raise
        raise Damaged(f"{type(error).__name__}: {error}") from error


@torch.no_grad()
def _read_tensors(reader: FileSystemReader, metadata: Metadata, tensors: dict[str, Tensors]) -> None:
    """`dcp.load` for one rank, in place, which needs nothing from the others."""
    planner = DefaultLoadPlanner()
    planner.set_up_planner({name: part for name, part in tensors.items() if part}, metadata)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    plan = planner.create_local_plan()
    with _reading():
        reader.read_data(plan, planner).wait()
