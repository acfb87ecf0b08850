"""A folder of checkpoints. Each appears and disappears by one rename, so a kill leaves none half there."""

import contextlib
import logging
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from dist_runtime.errors import CheckpointError
from dist_runtime.system import files

log = logging.getLogger(__name__)

FORMAT = 1

_MANIFEST = "manifest.json"
_COMMITTED = re.compile(r"step-(\d+)(?:\.(\d+))?")


class Manifest(Struct, frozen=True):
    """What a committed checkpoint holds."""

    format: int
    step: int
    world_size: int
    alike: list[str]  # the per-rank entries that were the same on every rank
    sizes: dict[str, int]


class Damaged(Exception):
    """This checkpoint cannot be read, but an older one may."""


@dataclass(frozen=True)
class CheckpointDirectory:
    """Lists, commits and prunes the checkpoints in one folder. Only rank 0 changes it."""

    path: Path

    def newest_first(self) -> list[Path]:
        try:
            names = os.listdir(self.path)  # glob would take a folder that cannot be read for an empty one
        except FileNotFoundError:
            return []
        found = [self.path / name for name in names if _COMMITTED.fullmatch(name)]
        return sorted(found, key=_order, reverse=True)

    def newest_whole(self) -> tuple[Path | None, dict[Path, str]]:
        """The newest checkpoint whose files are all there, and what is wrong with each newer one."""
        damage = {}
        for checkpoint in self.newest_first():
            try:
                check_whole(checkpoint)
            except Damaged as damaged:
                damage[checkpoint] = str(damaged)
            else:
                return checkpoint, damage
        if damage:
            raise self.unreadable(damage)
        return None, damage

    def draft(self, name: str) -> Path:
        return self.path / f".draft-{name}"

    def refuse_later(self, step: int) -> None:
        """Raise CheckpointError if the folder holds a later step than this."""
        if later := [path for path in self.newest_first() if step_of(path) > step]:
            raise CheckpointError(
                f"another run has saved {later[0].name} there. Give each run its own directory"
            )

    def commit(self, draft: Path, step: int, world_size: int, alike: list[str]) -> None:
        """Add a manifest to a draft, and rename it into place."""
        sizes = {str(path.relative_to(draft)): _size(path) for path in draft.rglob("*") if path.is_file()}
        files.write(draft / _MANIFEST, Manifest(FORMAT, step, world_size, alike, sizes))
        _sync(draft)
        # A second save of one step gets a new name: replacing a folder is not atomic.
        serial = max((number + 1 for at, number in map(_order, self.newest_first()) if at == step), default=0)
        draft.rename(self.path / (f"step-{step:09d}" + (f".{serial}" if serial else "")))
        _sync(self.path)

    def prune(self, keep: int) -> None:
        """Remove all but the newest checkpoint of each of the last `keep` steps."""
        kept: set[int] = set()
        for path in self.newest_first():
            if len(kept) < keep and step_of(path) not in kept:
                kept.add(step_of(path))
            else:
                path.rename(self.draft(uuid.uuid4().hex))
        self.sweep_up()

    def sweep_up(self) -> None:
        """Remove all drafts. Call it only while no save is under way."""
        for leftover in self.path.glob(".draft-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def pass_over(self, damage: dict[Path, str]) -> None:
        """Rename damaged checkpoints, which would else count as the newest and push good ones out."""
        for path, problem in damage.items():
            log.warning("Passing over the damaged checkpoint %s: %s", path, problem)
            with contextlib.suppress(OSError):  # the folder may be read-only, for an evaluation
                path.rename(self.path / f"damaged-{path.name}-{uuid.uuid4().hex[:6]}")

    def unreadable(self, damage: dict[Path, str]) -> CheckpointError:
        reasons = "".join(f"\n  {path.name}: {problem}" for path, problem in damage.items())
        return CheckpointError(
            f"No checkpoint in {self.path} can be read:{reasons}\n"
            "Put back a good copy, or move the folder away to start from step 0."
        )


def is_checkpoint(path: Path) -> bool:
    """Whether this folder is one committed checkpoint."""
    return (path / _MANIFEST).exists() and _COMMITTED.fullmatch(path.name) is not None


def step_of(checkpoint: Path) -> int:
    """The step in a checkpoint's name."""
    return _order(checkpoint)[0]


def read_manifest(checkpoint: Path) -> Manifest:
    """Read a checkpoint's manifest. Raises Damaged if that cannot be done."""
    try:
        return files.read_versioned(checkpoint / _MANIFEST, Manifest, FORMAT)
    except files.NewerFormat as error:
        raise CheckpointError(str(error)) from None
    except (OSError, files.DamagedRecord) as error:
        raise Damaged(str(error)) from None


def check_whole(checkpoint: Path) -> None:
    """Raise Damaged unless every file has the size that the manifest gives."""
    for name, size in read_manifest(checkpoint).sizes.items():
        try:
            found = _size(checkpoint / name)
        except OSError as error:
            raise Damaged(f"{name}: {error.strerror}") from None
        if found != size:
            raise Damaged(f"{name} has {found} of its {size} bytes")


def flush(draft: Path) -> None:
    """Sync the files that a framework has written, and may not have synced."""
    for path in draft.rglob("*"):
        _sync(path)


def _order(checkpoint: Path) -> tuple[int, int]:
    step, _, serial = checkpoint.name.removeprefix("step-").partition(".")
    return int(step), int(serial or 0)


def _size(path: Path) -> int:
    # Opened, because NFS answers a plain stat of another node's file from its cache.
    with path.open("rb") as file:
        return os.fstat(file.fileno()).st_size


def _sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
