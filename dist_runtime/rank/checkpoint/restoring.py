"""Reading the newest checkpoint that is whole into a `Checkpointer`'s state."""

import logging
from collections.abc import Callable
from pathlib import Path

from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import directory, integrity
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.integrity import Damaged
from dist_runtime.rank.checkpoint.reader import Reader, Restored
from dist_runtime.rank.checkpoint.state import LoopState
from dist_runtime.system import disk

log = logging.getLogger(__name__)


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
            raise directory.unreadable(damage)
        return None

    def restore_draft(self, draft: Path) -> Restored | None:
        """Load a snapshot that has just been written. None if it is damaged."""
        if self._try(draft, if_it_fits=False) or self._restored is None:
            return None
        if self._collective.rank == 0:
            log.info("Resuming at step %d from a snapshot in memory", self._restored.step)
        return self._restored

    def start_from(self, path: Path, subfolder: str) -> Restored | None:
        """Load the newest whole checkpoint of another run, and change nothing there."""
        paths = self._collective.together(
            f"Starting from {path}",
            lambda: None,
            lambda _: list(map(str, directory.find(path, subfolder))),
            list[str],
        )
        damage: dict[Path, str] = {}
        for checkpoint in map(Path, paths):
            if not (problem := self._try(checkpoint, if_it_fits=False, is_new_start=True)):
                if self._collective.rank == 0:
                    directory.warn_of(damage)
                    log.info("Starting from %s", checkpoint)
                return self._restored
            damage[checkpoint] = problem
        raise directory.unreadable(damage)

    def _try(self, checkpoint: Path, if_it_fits: bool, is_new_start: bool = False) -> str:
        """Check a checkpoint, and then load it, on all ranks. Returns the damage that any of them found."""
        rank, world_size, state = self._collective.rank, self._collective.world_size, self._state

        def load() -> None:
            reader = Reader(checkpoint, state.devices, rank, world_size)
            fits = not (if_it_fits and reader.absent(state.entries))
            self._restored = reader.resume(state, is_new_start=is_new_start) if fits else None

        def on_all(action: Callable[[], None]) -> str:
            return self._collective.together(
                f"Restoring {checkpoint}", lambda: _damage_in(action), lambda found: max(found, key=bool), str
            )

        return on_all(lambda: integrity.check(checkpoint, rank, world_size)) or on_all(
            lambda: disk.reread(load)
        )


def _list(folder: CheckpointDirectory) -> list[str]:
    if directory.is_checkpoint(folder.path):
        raise CheckpointError(
            "that is one checkpoint. Pass it as start_from, or the folder above it as directory"
        )
    return [path.name for path in folder.newest_first()]


def _damage_in(action: Callable[[], None]) -> str:
    try:
        action()
    except Damaged as damaged:
        return str(damaged)
    return ""
