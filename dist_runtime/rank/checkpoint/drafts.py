"""Writing checkpoints: every rank fills a draft folder, and rank 0 adds the manifest and renames it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct, convert

from dist_runtime.protocol import progress
from dist_runtime.rank import hydra_run, metric_log, warnings
from dist_runtime.rank.checkpoint import integrity
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.system import disk, files


class Written(Struct, frozen=True):
    """What a rank tells rank 0 of its part of a draft."""

    is_finite: bool
    checksums: dict[str, int] = {}  # rank 0 makes those of the files that no rank names
    digests: dict[str, str] = {}  # of its own entries


@dataclass(frozen=True)
class Save:
    """How one rank writes one checkpoint."""

    write: Callable[[Path], Written]
    complete: Callable[[Path], None]  # on rank 0, once all have written
    in_background: bool = False
    has_collectives: bool = False  # `write` waits for the other ranks by itself


@dataclass(frozen=True)
class Draft:
    """A checkpoint that is about to be written."""

    directory: CheckpointDirectory
    path: Path
    step: int
    save: Save
    keep: int | None  # None for a named one, which replaces the last of its name whatever their steps
    keeps_older: bool  # they hold weights that this one lacks

    def make(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self.save.has_collectives:  # an error in such a write cannot be shared, and so not be outlasted
            disk.probe(self.path)

    def seal(self, written: list[Written]) -> None:
        """Add the files that rank 0 writes last."""
        if self.keep is None:
            self.directory.refuse_others(hydra_run.output_dir())
        else:
            self.directory.refuse_later(self.step)
        self.save.complete(self.path)
        manifest = self._describe(written)
        files.write(self.path / integrity.MANIFEST, manifest)
        sync(self.path)
        if not manifest.is_finite:
            warnings.warn(
                f"A checkpoint in {self.directory.path} has weights that are NaN or infinite. The last "
                "finite one there is kept: to go back to it, delete the newer ones. A lower learning rate "
                "may help."
            )
        if self.keeps_older:
            self.directory.keep_all()

    def _describe(self, written: list[Written]) -> integrity.Manifest:
        paths = {str(path.relative_to(self.path)): path for path in self.path.rglob("*") if path.is_file()}
        known = {name: checksum for each in written for name, checksum in each.checksums.items()}
        others = (path for name, path in paths.items() if name not in known)
        return integrity.Manifest(
            format=integrity.FORMAT,
            step=self.step,
            world_size=len(written),
            alike=[
                name
                for name, digest in written[0].digests.items()
                if all(each.digests.get(name) == digest for each in written)
            ],
            sizes={name: integrity.size(path) for name, path in paths.items()},
            checksums=known | integrity.checksums(self.path, others),
            is_finite=all(each.is_finite for each in written),
            run=str(hydra_run.output_dir()),
        )


def write_and_commit(drafts: Sequence[Draft], collective: StoreCollective) -> None:
    """Write checkpoints that belong together. None is committed before all are written."""
    doing = f"Saving step {drafts[0].step} in {drafts[0].directory.path}"
    has_collectives = any(draft.save.has_collectives for draft in drafts)

    def make() -> None:
        for draft in drafts:
            draft.make()

    def write() -> list[Written]:
        if not has_collectives:
            make()
        return [draft.save.write(draft.path) for draft in drafts]

    def seal_and_commit(reports: list[Any]) -> None:
        metric_log.flush()  # a resumed run does not log these steps again
        by_rank = convert(reports, list[list[Written]])
        for number, draft in enumerate(drafts):
            draft.seal([of_rank[number] for of_rank in by_rank])
        commit(drafts)

    if not has_collectives:
        collective.together(doing, write, seal_and_commit, type(None))
        return
    collective.together(doing, make, lambda _: None, type(None))
    # Outside `together`: a rank that failed would wait there for those in the framework's barrier.
    with progress.own.busy():
        report = write()
    collective.together(doing, lambda: report, seal_and_commit, type(None))


def write_if_finite(draft: Draft, collective: StoreCollective) -> bool:
    """Write a draft that can be read as a checkpoint, and `commit` later. False if a weight is not finite."""

    def write() -> Written:
        draft.make()
        return draft.save.write(draft.path)

    def seal(reports: list[Any]) -> bool:
        written = convert(reports, list[Written])
        if is_finite := all(each.is_finite for each in written):
            draft.seal(written)
        return is_finite

    return collective.together(f"Writing step {draft.step} in {draft.directory.path}", write, seal, bool)


def commit(drafts: Sequence[Draft]) -> None:
    """On rank 0, give sealed drafts their names, and remove what they replace."""
    names = [draft.directory.name_for(draft.step) for draft in drafts]
    for draft, name in zip(drafts, names, strict=True):
        draft.path.rename(name)
    for draft, name in zip(drafts, names, strict=True):
        sync(draft.directory.path)
        if draft.keep is None:
            draft.directory.replace_all_with(name)
        else:
            draft.directory.prune(draft.keep)


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
