"""Reading the newest checkpoint that is whole into a `Checkpointer`'s state."""

import contextlib
import io
import logging
import pickle
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dist_runtime.errors import CheckpointError
from dist_runtime.rank import hydra_run, warnings
from dist_runtime.rank.checkpoint import directory, hidden, integrity, serialisation
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.entries import LOOSE
from dist_runtime.rank.checkpoint.integrity import Damaged
from dist_runtime.rank.checkpoint.saving import SHARED_FILE, rank_file
from dist_runtime.rank.checkpoint.shared import Shared, Stored, Tensors
from dist_runtime.rank.checkpoint.state import LoopState
from dist_runtime.system import disk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    """What a checkpoint holds besides the app's entries."""

    step: int
    place: dict[str, Any]  # in the epoch loop
    random_state: dict[str, Any] | None  # None if the number of ranks has changed
    modes: dict[str, bool]  # training or evaluation, by module
    saved_at: float
    is_saved_by_hand: bool  # by a Checkpointer that has never stepped
    is_of_this_run: bool
    left_weights_behind: bool  # of ranks that are no longer there


class Restorer:
    """Chooses a checkpoint and loads it. Every rank makes one."""

    def __init__(self, state: LoopState, collective: StoreCollective) -> None:
        self._state, self._collective = state, collective
        self._restored: Restored | None = None

    def restore(self, folder: CheckpointDirectory, *, if_it_fits: bool = False) -> Restored | None:
        """Load the newest checkpoint that is not damaged. None if there has never been one.

        With `if_it_fits`, one that lacks some of the entries is no error, and counts as none.
        """
        collective = self._collective
        names = collective.together(
            f"Restoring from {folder.path}", lambda: None, lambda _: _list(folder), list[str]
        )
        damage: dict[Path, str] = {}
        for checkpoint in (folder.path / name for name in names):
            if problem := self._try(checkpoint, if_it_fits):
                damage[checkpoint] = problem
                continue
            if collective.rank == 0 and self._restored is not None:
                folder.pass_over(damage)
                log.info("Resuming at step %d from %s", directory.step_of(checkpoint), checkpoint)
            return self._restored
        if damage:
            raise folder.unreadable(damage)
        return None

    def _try(self, checkpoint: Path, if_it_fits: bool) -> str:
        """Check a checkpoint, and then load it, on all ranks. Returns the damage that any of them found."""
        rank, world_size = self._collective.rank, self._collective.world_size

        def load() -> None:
            reader = _Reader(checkpoint, self._state, rank, world_size)
            self._restored = None if if_it_fits and reader.absent() else reader.load()

        def on_all(action: Callable[[], None]) -> str:
            return self._collective.together(
                f"Restoring {checkpoint}", lambda: _damage_in(action), lambda found: max(found, key=bool), str
            )

        return on_all(lambda: integrity.check(checkpoint, rank, world_size)) or on_all(
            lambda: disk.reread(load)
        )


class _Reader:
    """One checkpoint, as one rank loads it. With another number of ranks, it reads rank 0's file."""

    def __init__(self, checkpoint: Path, state: LoopState, rank: int, world_size: int) -> None:
        self._path, self._state, self._entries = checkpoint, state, state.entries
        self._manifest, self._world_size = integrity.read_manifest(checkpoint), world_size
        self._is_same_world = self._manifest.world_size == world_size
        with self._reading():
            self._files = FileSystemReader(checkpoint)
            self._metadata = self._files.read_metadata()
            self._shared = pickle.loads((checkpoint / SHARED_FILE).read_bytes())
            self._mine = pickle.loads(
                (checkpoint / rank_file(rank if self._is_same_world else 0)).read_bytes()
            )
        self._differing: list[str] = self._part("differing_names", [])

    def absent(self) -> set[str]:
        """The app's entries that the checkpoint lacks."""
        shared = {name for name in self._entries.shared() if not name.endswith(LOOSE)}
        return (shared - {*self._shared, *self._differing}) | (
            self._entries.own.keys() - set(self._mine["own"])
        )

    def load(self) -> Restored:
        if absent := self.absent():
            names = {*self._shared, *self._differing, *self._mine["own"]}
            raise CheckpointError(
                f"it has no {min(absent)!r} of this kind, only {sorted(names)}. "
                "Resume with the same state and per_rank, or use another directory"
            )
        loop, unseen, own = self._part("loop"), self._part("hidden"), self._entries.own
        followers = {
            name: self._deserialise(self._mine["own"][name])
            for name, entry in own.items()
            if self._is_same_world or (entry.may_follow and name in self._manifest.alike)
        }
        if changes := self._part("structure"):
            self._state.structure.apply(changes)
        self._load_shared()
        for name, saved in followers.items():
            own[name].apply(saved)
        left = [name for name in own if name not in followers]
        if not self._is_same_world:
            self._name_what_is_left(left, loop["place"], bool(unseen) and hidden.has_gradients(unseen))
        elif unseen:
            hidden.apply(self._entries, unseen)
        run = hydra_run.output_dir()
        return Restored(
            step=self._manifest.step,
            place=loop["place"],
            random_state=loop["random"] if self._is_same_world else None,
            modes=loop.get("modes", {}),
            saved_at=loop.get("saved_at", 0),
            is_saved_by_hand=loop.get("by_hand", self._manifest.step == 0),
            is_of_this_run=self._manifest.run == str(run) or self._path.is_relative_to(run),
            left_weights_behind=not self._is_same_world
            and (bool(self._differing) or any(own[name].has_weights for name in left)),
        )

    def _load_shared(self) -> None:
        entries, buffers = self._entries.shared(), self._part("buffers")
        kept = self._part("differing", {}) if self._is_same_world else {}
        rests = {
            name: self._deserialise(self._shared[name])
            for name in entries.keys() & self._shared - kept.keys()
        }
        tensors = {name: self._targets(name, entries[name], rest) for name, rest in rests.items()}
        self._read_tensors(tensors)
        for name, entry in entries.items():
            if name in kept:
                entry.apply(*kept[name])
            elif name in rests:
                entry.apply(tensors[name] | buffers.get(name, {}), rests[name])

    def _targets(self, name: str, entry: Shared, rest: Any) -> Tensors:
        stored: Stored = {
            key.removeprefix(f"{name}."): each
            for key, each in self._metadata.state_dict_metadata.items()
            if key.startswith(f"{name}.") and isinstance(each, TensorStorageMetadata)
        }
        try:
            return entry.targets(stored, rest)
        except CheckpointError as error:
            raise CheckpointError(
                f"in {name!r}, {error}. Resume the same model, or use another directory"
            ) from None

    @torch.no_grad()
    def _read_tensors(self, tensors: Mapping[str, Tensors]) -> None:
        """`dcp.load` for one rank, in place, which needs nothing from the others."""
        planner = DefaultLoadPlanner()
        planner.set_up_planner({name: part for name, part in tensors.items() if part}, self._metadata)
        self._files.set_up_storage_reader(self._metadata, is_coordinator=False)
        plan = planner.create_local_plan()
        with self._reading():
            self._files.read_data(plan, planner).wait()

    def _part(self, key: str, default: Any = None) -> Any:
        """A part of the rank's file. Earlier releases wrote only some of them."""
        return self._deserialise(self._mine[key]) if key in self._mine else default

    def _deserialise(self, data: bytes) -> Any:
        try:
            return serialisation.load(io.BytesIO(data), self._state.devices)
        except Exception:
            # Unpickling runs the app's code and fills a GPU, so only the archive's checksums prove damage.
            with self._reading():
                if broken := zipfile.ZipFile(io.BytesIO(data)).testzip():
                    raise zipfile.BadZipFile(f"{broken} fails its checksum") from None
            raise

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """In a checkpoint that has no checksums, takes a file that cannot be parsed for a damaged one."""
        try:
            yield
        except Exception as error:
            is_garbled = isinstance(error, pickle.UnpicklingError | EOFError | zipfile.BadZipFile)
            if not self._manifest.checksums and (is_garbled or "failed reading zip archive" in str(error)):
                raise Damaged(f"{type(error).__name__}: {error}") from error
            raise

    def _name_what_is_left(self, names: list[str], place: dict[str, Any], has_gradients: bool) -> None:
        left = [
            *map(repr, names),
            *(f"the other ranks' {name!r}" for name in self._differing),
            "the random state",
        ]
        if has_gradients:
            left.append("the gradients of an unfinished accumulation")
        if place["batches"]:
            left.append(f"the place in epoch {place['epoch']}, which starts again")
        warnings.warn(
            f"The checkpoint was saved by {self._manifest.world_size} ranks, and there are "
            f"{self._world_size} now. Not restored: {', '.join(left)}. For an exact resume, keep the number "
            "of ranks."
        )


def _list(folder: CheckpointDirectory) -> list[str]:
    if directory.is_checkpoint(folder.path):
        raise CheckpointError("that is one checkpoint. Pass the folder above it as directory")
    return [path.name for path in folder.newest_first()]


def _damage_in(action: Callable[[], None]) -> str:
    try:
        action()
    except Damaged as damaged:
        return str(damaged)
    return ""
