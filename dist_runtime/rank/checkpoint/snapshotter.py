"""Snapshots in node memory: saves whose writing is put off until a crash calls for it.

A rank holds only its share of the state, as for any save. So after a restart in place, all ranks write the
newest snapshot into a draft, and read that like any checkpoint. It is committed once the run has taken a step
from it, so an attempt that fails before leaves the disk as it was.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dist_runtime.errors import CheckpointError
from dist_runtime.protocol import progress
from dist_runtime.rank import metric_log
from dist_runtime.rank.checkpoint import drafts, host_buffer, saving, writers
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory, step_of
from dist_runtime.rank.checkpoint.drafts import Draft, Save, Written
from dist_runtime.rank.checkpoint.node_memory import Label, NodeMemory
from dist_runtime.rank.checkpoint.snapshot import Snapshot
from dist_runtime.rank.checkpoint.state import LoopState
from dist_runtime.rank.checkpoint.trigger import SnapshotOutcome

log = logging.getLogger(__name__)


class Snapshotter:
    """Takes and rescues one training's snapshots. Every rank makes the same calls on it.

    No failure to keep a snapshot is an error, since the checkpoints on disk are there as ever.
    """

    def __init__(self, state: LoopState, memory: NodeMemory, collective: StoreCollective) -> None:
        self._state, self._memory, self._collective = state, memory, collective

    def take(self, label: Label) -> Callable[[], SnapshotOutcome]:
        """Copy the state, and return what is left to do in the background.

        If the memory has yet to be got, only that is done, since it takes many times as long as a copy.
        """
        compared = self._state.compare(self._collective, skip_differing=True)
        try:
            taken = self._state.take(compared, has_random_state=True)
            needs = host_buffer.needs_of(taken)
            if needs.mapped_bytes and not self._memory.is_reserved and self._memory.has_room_for(needs):
                return lambda: "reserved" if self._reserve(needs) else "not kept"
            held = self._hold(taken, needs)
        except Exception as error:  # from the app's state_dict(), or from pickling what that returns
            log.debug("No snapshot is taken: %r", error)
            held = None
        return lambda: "kept" if held is not None and self._mark_whole(held, label) else "not kept"

    def prepare(self, label: Label) -> Save:
        """A periodic save, whose copy is a snapshot too."""
        taken = self._state.take(self._state.compare(self._collective), has_random_state=True)
        needs = host_buffer.needs_of(taken)
        if (held := self._hold(taken, needs)) is None:
            return self._state.save_of(taken, self._collective, may_use_background=True)
        save = saving.save_of(held, self._collective, in_background=True)

        def write(draft: Path) -> Written:
            self._mark_whole(held, label)
            with contextlib.suppress(OSError):  # the other buffer, so that the next save does not wait for it
                self._memory.reserve(needs)
            return save.write(draft)

        return replace(save, write=write)

    def rescue(self, directory: CheckpointDirectory, keep: int) -> tuple[Draft, Label] | None:
        """Write the newest snapshot that all ranks hold into a draft, if the disk has no such step."""
        collective, folder = self._collective, str(directory.path)
        doing = f"Rescuing a snapshot for {folder}"
        labels = [label for label in self._memory.labels() if label.folder == folder]

        def choose(by_rank: list[list[str]]) -> str | None:
            on_disk = max(map(step_of, directory.newest_first()), default=0)
            common = [each for each in labels if all(each.name in names for names in by_rank)]
            newest = max(common, key=lambda each: each.taken_at, default=None)
            return newest.name if newest and newest.step > on_disk else None

        name = collective.together(doing, lambda: [each.name for each in labels], choose, str | None)  # type: ignore[arg-type]
        with progress.own.busy():
            held = self._memory.take(folder, name)
        if (
            name is None
            or not collective.together(doing, lambda: held is not None, all, bool)
            or held is None
        ):
            return None
        label = next(each for each in labels if each.name == name)
        save = saving.save_of(held, collective, in_background=False)
        draft = Draft(directory, directory.draft(name), label.step, save, keep, label.keeps_older)
        try:
            return (draft, label) if drafts.write_if_finite(draft, collective) else None
        except CheckpointError as error:
            if collective.rank == 0:
                log.warning("The snapshot in memory is of no use. %s", error)
            return None

    def forget(self, directory: CheckpointDirectory) -> None:
        """Drop the folder's snapshots, as a training goes on from what the disk has."""
        self._memory.take(str(directory.path), None)

    def release(self, directory: CheckpointDirectory) -> None:
        """Give the memory back, unless it holds a snapshot that a later training has yet to rescue."""
        writers.wait_for_all()
        if all(label.folder == str(directory.path) for label in self._memory.labels()):
            self._memory.release()

    def _reserve(self, needs: host_buffer.Needs) -> bool:
        try:
            self._memory.reserve(needs)
        except OSError:
            self._memory.release()
            return False
        return True

    def _hold(self, taken: Snapshot, needs: host_buffer.Needs) -> Snapshot | None:
        try:
            with progress.own.busy():
                return self._memory.hold(taken) if self._memory.has_room_for(needs) else None
        except OSError:
            self._memory.release()
            return None

    def _mark_whole(self, held: Snapshot, label: Label) -> bool:
        metric_log.flush(in_full=False)  # a resumed run does not log these steps again
        try:
            self._memory.mark_whole(held, label)
        except Exception as error:  # such as a full /dev/shm, or a kind of tensor that does not pickle
            log.debug("No snapshot is kept: %r", error)
            return False
        return True
