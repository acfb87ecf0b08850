"""One checkpoint of a `Checkpointer`, as one rank reads it."""

import contextlib
import io
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from dist_runtime.errors import CheckpointError
from dist_runtime.rank import hydra_run, link, warnings
from dist_runtime.rank.checkpoint import hidden, integrity, randomness, serialisation
from dist_runtime.rank.checkpoint.entries import LOOSE, Entries
from dist_runtime.rank.checkpoint.hyperparameters import SEED, are_changed_on_purpose
from dist_runtime.rank.checkpoint.integrity import Damaged
from dist_runtime.rank.checkpoint.saving import SHARED_FILE, rank_file
from dist_runtime.rank.checkpoint.shared import Shared, Stored, Tensors
from dist_runtime.rank.checkpoint.state import LoopState
from dist_runtime.rank.checkpoint.structure import Structure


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
    is_in_its_runs_folder: bool
    is_for_new_settings: bool  # the run is a fork, or `resume --set` has changed what the checkpoint holds
    left_weights_behind: bool  # of ranks that are no longer there


class Reader:
    """Needs no help from other ranks. With another number of them, it reads rank 0's file."""

    def __init__(self, checkpoint: Path, devices: Sequence[torch.device], rank: int, world_size: int) -> None:
        self._path, self._devices = checkpoint, devices
        self._manifest, self._world_size = integrity.read_manifest(checkpoint), world_size
        self._is_same_world = self._manifest.world_size == world_size
        with self._reading():
            self._files = FileSystemReader(checkpoint)
            self._metadata = self._files.read_metadata()
            self._shared = self._unpickle(SHARED_FILE)
            self._mine = self._unpickle(rank_file(rank if self._is_same_world else 0))
        self._differing: list[str] = self._part("differing_names", [])

    def absent(self, entries: Entries) -> set[str]:
        """The app's entries that the checkpoint lacks."""
        shared = {name for name in entries.shared() if not name.endswith(LOOSE)}
        return (shared - {*self._shared, *self._differing}) | (entries.own.keys() - set(self._mine["own"]))

    def load_some(self, state: Mapping[str, Any]) -> int:
        """Load only these entries. Returns the step."""
        entries = Entries(state, per_rank=state.keys() & self._mine["own"].keys())
        self._require(entries, "Use the names that its Checkpointer had")
        of_one_rank = [
            name for name, own in entries.own.items() if own.has_weights and name not in self._manifest.alike
        ]
        of_one_rank += [name for name in state if name in self._differing and name not in self._shared]
        if of_one_rank and not self._is_same_world:
            raise CheckpointError(
                f"each of its {self._manifest.world_size} ranks had its own {of_one_rank[0]!r}. Load that on "
                "as many"
            )
        if changes := self._part("structure"):
            Structure(entries).apply(changes)
        self._load_shared(entries)
        for name, own in entries.own.items():
            own.apply(self._deserialise(self._mine["own"][name]))
        return self._manifest.step

    def resume(self, state: LoopState, *, is_new_start: bool) -> Restored:
        """Load all that a loop needs to go on. With `is_new_start`, it is where another run's begins."""
        entries, run = state.entries, hydra_run.output_dir()
        self._require(entries, "Resume with the same state and per_rank, or use another directory")
        is_of_this_run = self._manifest.run == str(run) or self._path.is_relative_to(run)
        loop, earlier, built = self._part("loop"), self._part("hyperparameters"), state.hyperparameters
        random_state = loop["random"] if self._is_same_world else None
        is_in_its_runs_folder = (
            self._path.is_relative_to(self._manifest.run)
            if self._manifest.run
            else (self._path.parents[1] / ".hydra").exists()
        )
        # Without our launchers, one run may be started again and again with a fixed `directory`.
        is_inherited = (
            not is_of_this_run and earlier is not None and (is_in_its_runs_folder or link.current())
        )
        is_changed, is_doubtful = is_inherited or are_changed_on_purpose(), loop.get("began_trained", False)
        takes_changes = is_new_start or (is_changed and not is_doubtful)
        if takes_changes and random_state and SEED in built.changed_since(earlier or {}):
            random_state = randomness.capture(state.own_devices)
        elif not takes_changes and (is_changed or not is_doubtful):
            built.warn_of_changes(earlier or {})
        with (
            built.outlasting(None if is_doubtful else earlier) if takes_changes else contextlib.nullcontext()
        ):
            left = self._load_all(state, loop["place"])
        return Restored(
            step=self._manifest.step,
            place=loop["place"],
            random_state=random_state,
            modes=loop.get("modes", {}) if is_of_this_run or is_new_start else {},
            saved_at=loop.get("saved_at", 0),
            is_saved_by_hand=loop.get("by_hand", self._manifest.step == 0),
            is_of_this_run=is_of_this_run and not is_new_start,
            is_in_its_runs_folder=is_in_its_runs_folder,
            is_for_new_settings=is_new_start
            or (are_changed_on_purpose() and bool(built.changed_since(earlier or {}))),
            left_weights_behind=not self._is_same_world
            and (bool(self._differing) or any(entries.own[name].has_weights for name in left)),
        )

    def _require(self, entries: Entries, cure: str) -> None:
        if absent := self.absent(entries):
            names = {*self._shared, *self._differing, *self._mine["own"]}
            raise CheckpointError(f"it has no {min(absent)!r} of this kind, only {sorted(names)}. {cure}")

    def _load_all(self, state: LoopState, place: dict[str, Any]) -> list[str]:
        """Returns the entries that another number of ranks cannot take over."""
        unseen, own = self._part("hidden"), state.entries.own
        followers = {
            name: self._deserialise(self._mine["own"][name])
            for name, entry in own.items()
            if self._is_same_world or (entry.may_follow and name in self._manifest.alike)
        }
        if changes := self._part("structure"):
            state.structure.apply(changes)
        self._load_shared(state.entries)
        for name, saved in followers.items():
            own[name].apply(saved)
        left = [name for name in own if name not in followers]
        if not self._is_same_world:
            self._name_what_is_left(left, place, bool(unseen) and hidden.has_gradients(unseen))
        elif unseen:
            hidden.apply(state.entries, unseen)
        return left

    def _load_shared(self, of: Entries) -> None:
        entries, buffers = of.shared(), self._part("buffers")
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

    def _unpickle(self, name: str) -> Any:
        with (self._path / name).open("rb") as file:
            # `load` needs half the memory, but in an unchecked file it would allocate a garbled length.
            return pickle.load(file) if self._manifest.checksums else pickle.loads(file.read())

    def _part(self, key: str, default: Any = None) -> Any:
        """A part of the rank's file. Earlier releases wrote only some of them."""
        return self._deserialise(self._mine[key]) if key in self._mine else default

    def _deserialise(self, data: bytes) -> Any:
        try:
            return serialisation.load(io.BytesIO(data), self._devices)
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
            *(
                f"the other ranks' {name!r}" if name in self._shared else repr(name)
                for name in self._differing
            ),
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
