"""A folder of checkpoints. Each appears and disappears by one rename, so a kill leaves none half there."""

import contextlib
import logging
import os
import re
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import integrity
from dist_runtime.rank.checkpoint.integrity import Damaged
from dist_runtime.system import files

log = logging.getLogger(__name__)

_COMMITTED = re.compile(r"step-(\d+)(?:\.(\d+))?")
_NAME = re.compile(r"(?!step-|of-|damaged-|earlier-steps)\w[\w.=-]{0,99}")
_KEEP_MARK = "keep"


@dataclass(frozen=True)
class CheckpointDirectory:
    """Lists, commits and prunes the checkpoints in one folder. Only rank 0 changes it."""

    path: Path

    def newest_first(self) -> list[Path]:
        names = files.names_in(self.path)  # glob would take a folder that cannot be read for an empty one
        found = [self.path / name for name in names if _COMMITTED.fullmatch(name)]
        return sorted(found, key=_order, reverse=True)

    def newest_whole(self, trusted_step: int | None = None) -> tuple[Path | None, dict[Path, str]]:
        """The newest checkpoint whose files are right, and what is wrong with each newer one.

        The only checkpoint of `trusted_step` is not read, since the caller has just loaded it.
        """
        damage, found = {}, self.newest_first()
        for checkpoint in found:
            try:
                if [path for path in found if step_of(path) == trusted_step] != [checkpoint]:
                    integrity.check(checkpoint)
            except Damaged as damaged:
                damage[checkpoint] = str(damaged)
            else:
                return checkpoint, damage
        if damage:
            raise unreadable(damage)
        return None, damage

    def draft(self, name: str) -> Path:
        return self.path / f".draft-{name}"

    def refuse_later(self, step: int) -> None:
        """Raise CheckpointError if the folder holds a later step than this."""
        if later := [path for path in self.newest_first() if step_of(path) > step]:
            raise CheckpointError(
                f"another run has saved {later[0].name} there. Give each run its own directory"
            )

    def refuse_others(self, run: Path) -> None:
        """Raise CheckpointError if the folder lies in another run's, and holds a checkpoint of that run."""
        for path in self.newest_first():
            with contextlib.suppress(Damaged):
                owner = integrity.read_manifest(path).run
                if owner and path.is_relative_to(owner) and not path.is_relative_to(run):
                    raise CheckpointError(
                        f"it would replace the checkpoint of the run in {owner}. To begin from that run and "
                        "leave it alone, pass it as start_from, and not as directory"
                    )

    def name_for(self, step: int) -> Path:
        """Where a checkpoint of this step goes. A second one gets a new name, as replacing is not atomic."""
        serial = max((number + 1 for at, number in map(_order, self.newest_first()) if at == step), default=0)
        return self.path / (f"step-{step:09d}" + (f".{serial}" if serial else ""))

    def keep_all(self) -> None:
        """Mark the checkpoints that are there now, so that they are never pruned."""
        for path in self.newest_first():
            (path / _KEEP_MARK).touch()

    def prune(self, keep: int) -> None:
        """Remove all but the newest checkpoint of each of the last `keep` steps.

        Those that are marked stay too, and so does the last one whose weights are finite.
        """
        found = self.newest_first()
        last_finite = next(filter(_is_finite, found), None)
        kept: set[int] = set()
        for path in found:
            if len(kept) < keep and step_of(path) not in kept:
                kept.add(step_of(path))
            elif path != last_finite and _KEEP_MARK not in os.listdir(path):
                path.rename(self.draft(uuid.uuid4().hex))
        self.sweep_up()

    def sweep_up(self) -> None:
        """Remove all drafts. Call it only while no save is under way."""
        for leftover in self.path.glob(".draft-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def pass_over(self, damage: dict[Path, str]) -> None:
        """Rename damaged checkpoints, which would else count as the newest and push good ones out."""
        warn_of(damage)
        for path in damage:
            with contextlib.suppress(OSError):  # the folder may be read-only, for an evaluation
                path.rename(self.path / f"damaged-{path.name}-{uuid.uuid4().hex[:6]}")

    def replace_all_with(self, kept: Path) -> None:
        """Remove every checkpoint but this one."""
        for path in self.newest_first():
            if path != kept:
                path.rename(self.draft(uuid.uuid4().hex))
        self.sweep_up()

    def named(self, name: str) -> "CheckpointDirectory":
        """The subfolder for the checkpoint of this name."""
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                f'{name!r} cannot name a checkpoint. Use up to 100 letters, digits and "_.=-", as in "best", '
                'and begin with none of "step-", "of-" and "damaged-".'
            )
        return CheckpointDirectory(self.path / name)


def find(path: Path, subfolder: str = "") -> list[Path]:
    """`find_in`, or the one checkpoint that this is. Raises CheckpointError if there is none."""
    if (path / integrity.MANIFEST).is_file() and (is_checkpoint(path) or not find_in(path, subfolder)):
        return [path]
    if found := find_in(path, subfolder):
        return found
    what = "holds no checkpoint" if path.exists() else "does not exist"
    raise CheckpointError(
        f"{path} {what}. Give the folder of a run that has saved, its checkpoints, or one of them"
    )


def find_in(path: Path, subfolder: str = "") -> list[Path]:
    """The checkpoints in a run's folder or its `checkpoints`, newest first. `subfolder` is preferred."""
    folders = (each / below for below in (subfolder, "") for each in (path, path / "checkpoints"))
    listed = (CheckpointDirectory(folder).newest_first() for folder in folders if folder.is_dir())
    return next(filter(None, listed), [])


def first_whole(checkpoints: list[Path]) -> Path:
    """The first of these whose files are right."""
    damage = {}
    for checkpoint in checkpoints:
        try:
            integrity.check(checkpoint)
        except Damaged as damaged:
            damage[checkpoint] = str(damaged)
        else:
            warn_of(damage)
            return checkpoint
    raise unreadable(damage)


def warn_of(damage: dict[Path, str]) -> None:
    """Log that these checkpoints are passed over."""
    for path, problem in damage.items():
        log.warning("Passing over the damaged checkpoint %s: %s", path, problem)


def unreadable(damage: dict[Path, str]) -> CheckpointError:
    """The error for a folder in which every checkpoint is damaged."""
    reasons = "".join(f"\n  {path.name}: {problem}" for path, problem in damage.items())
    return CheckpointError(
        f"No checkpoint in {next(iter(damage)).parent} can be read:{reasons}\n"
        "Put back a good copy, or move the folder away to start from step 0."
    )


def is_checkpoint(path: Path) -> bool:
    """Whether this folder is one committed checkpoint."""
    return (path / integrity.MANIFEST).exists() and _COMMITTED.fullmatch(path.name) is not None


def step_of(checkpoint: Path) -> int:
    """The step in a checkpoint's name."""
    return _order(checkpoint)[0]


def _is_finite(checkpoint: Path) -> bool:
    try:
        return integrity.read_manifest(checkpoint).is_finite
    except Damaged:
        return False


def _order(checkpoint: Path) -> tuple[int, int]:
    step, _, serial = checkpoint.name.removeprefix("step-").partition(".")
    return int(step), int(serial or 0)
