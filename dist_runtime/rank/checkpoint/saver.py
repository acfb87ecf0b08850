"""Carrying out the saves and snapshots that a `CheckpointManager` has found due."""

import functools
import logging
import math
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import torch

from dist_runtime.errors import CheckpointError
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Saved
from dist_runtime.rank import link, usage
from dist_runtime.rank.checkpoint import drafts, occupancy, tracing, trainings, writers
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.drafts import Draft, Save
from dist_runtime.rank.checkpoint.node_memory import Label
from dist_runtime.rank.checkpoint.snapshotter import Snapshotter
from dist_runtime.rank.checkpoint.trainings import Training
from dist_runtime.rank.checkpoint.trigger import SaveTrigger
from dist_runtime.system import disk

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 2  # after a save that the disk has refused, if training waits for it
_RETRY_LATER_S = 10  # and if it goes on


class Subject(Protocol):
    """The state that a manager saves."""

    def prepare(self, collective: StoreCollective, may_use_background: bool, has_random_state: bool) -> Save:
        """The `Save` of the state as it is now. All ranks call it together."""

    def observe(self) -> tracing.Observation:
        """The state as `check_resume` compares it."""


class Saver:
    """Writes one training's checkpoints, in the foreground or the background, and outlasts a bad disk.

    Args:
        token: Tells this saver's drafts from all others. It is the same on every rank.
        entries: As for `Training`.

    Attributes:
        keeps_older: Set it to have the next save mark the earlier checkpoints, so that none is pruned.
        snapshotter: Set it before the training begins to have snapshots kept in node memory.
    """

    def __init__(
        self,
        subject: Subject,
        directory: CheckpointDirectory,
        collective: StoreCollective,
        trigger: SaveTrigger,
        *,
        keep: int,
        devices: Sequence[torch.device],
        token: str,
        entries: dict[str, int] | None,
    ) -> None:
        self._subject, self._directory, self._collective = subject, directory, collective
        self._trigger, self._keep, self._token = trigger, keep, token
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._run = trainings.current()
        self.training = Training(weakref.ref(self), directory.path, entries)
        self.keeps_older = False
        self.snapshotter: Snapshotter | None = None
        self._saves = 0
        self._error: Exception | None = None
        self._has_warned = False

    def occupy(self) -> None:
        """Note that this training writes into its folder. Rank 0 raises if another live run does."""
        if self._collective.rank == 0:
            occupancy.occupy(self._directory.path)

    def rescue(self, load: Callable[[Path], T | None]) -> T | None:
        """Load the snapshot that an earlier attempt has left in node memory, if it is newer than the disk."""
        if self.snapshotter is None:
            return None
        if self.training.has_begun or self._run.predecessor(self.training, self._directory.path):
            self.snapshotter.forget(self._directory)
            return None
        if (found := self.snapshotter.rescue(self._directory, self._keep)) is None:
            return None
        draft, label = found
        if (loaded := load(draft.path)) is not None:
            rank = self._collective.rank
            self.training.rescued = functools.partial(_commit_rescued, draft, label.run_step, rank)
        return loaded

    def await_writes(self) -> None:
        """Wait for the saves in the background. Raises CheckpointError if ours has failed."""
        writers.wait_for_all()
        error, self._error = self._error, None
        if error is not None and not isinstance(error, CheckpointError):
            raise CheckpointError(str(error)) from error
        if error is not None and not error.may_pass:
            raise error

    def save_now(self, chosen: list[Training]) -> None:
        """Save in the foreground, and wait for a disk that refuses."""
        _outlast_disk(lambda: self.save(chosen, may_use_background=False))

    def save(self, chosen: list[Training], may_use_background: bool) -> None:
        """Save these trainings together. Raises CheckpointError if a save in the foreground fails."""
        asked = time.monotonic()
        self.await_writes()
        savers = self._savers_of(chosen)
        self._await_gpus()
        started = time.monotonic()
        # The random state of this moment says nothing about a loop that has yet to take its first step.
        prepared = [
            each._prepare(may_use_background, each is self or each.training.step > 0) for each in savers
        ]
        write = functools.partial(self._write, savers, prepared, self._run.total, started)
        if prepared and all(draft.save.in_background for draft in prepared):
            writers.start(functools.partial(self._in_background, write, time.monotonic() - started))
        elif prepared:
            write(None)
        usage.note()
        progress.own.count_saving(time.monotonic() - asked)

    def save_apart(self, step: int, name: str) -> None:
        """Save this step under a name. That is no progress, since no attempt resumes from it."""
        directory, started = self._directory.named(name), time.monotonic()
        self.occupy()
        self.await_writes()

        def save() -> None:
            self._saves += 1
            prepared = self._subject.prepare(self._collective, False, True)
            draft = Draft(
                directory, directory.draft(f"{self._token}-{self._saves}"), step, prepared, None, False
            )
            drafts.write_and_commit([draft], self._collective)

        _outlast_disk(save)
        progress.own.count_saving(time.monotonic() - started)

    def snapshot(self) -> None:
        """Copy the state into node memory, if it is all that a restart would need."""
        run = self._run
        if self.snapshotter is None or run.turns.may_be_in_first or not run.is_alone(self.training):
            return
        asked = time.monotonic()
        self.await_writes()
        self._await_gpus()
        started = time.monotonic()
        self._saves += 1
        finish = self.snapshotter.take(self._label())
        stall_s = time.monotonic() - started
        writers.start(lambda: self._trigger.note_snapshot(finish(), stall_s))
        progress.own.count_saving(time.monotonic() - asked)

    def _label(self) -> Label:
        name, folder = f"{self._token}-{self._saves}", str(self._directory.path)
        return Label(name, folder, self.training.step, self._run.total, self.keeps_older, time.time())

    def _await_gpus(self) -> None:
        for device in self._gpus:
            torch.cuda.synchronize(device)  # a collective that is stuck must not pass for a slow save

    def _savers_of(self, chosen: list[Training]) -> list["Saver"]:
        """Those that are alive on every rank. One that the app has dropped is collected at any time."""
        if chosen == [self.training]:
            return [self]
        savers = [training.saver() for training in chosen]
        everywhere = self._collective.together(
            f"Saving in {self._directory.path}",
            each=lambda: [saver is not None for saver in savers],
            then=lambda by_rank: list(map(all, zip(*by_rank, strict=True))),
            answer=list[bool],
        )
        return [saver for saver, is_alive in zip(savers, everywhere, strict=True) if saver and is_alive]

    def _prepare(self, may_use_background: bool, has_random_state: bool) -> Draft:
        self._saves += 1
        self.occupy()  # the disk may have refused that so far
        self._trigger.hold_timer()
        if may_use_background and self.snapshotter and self._run.is_alone(self.training):
            save = self.snapshotter.prepare(self._label())
        else:
            save = self._subject.prepare(self._collective, may_use_background, has_random_state)
        step = self.training.saved_step = self.training.step
        path = self._directory.draft(f"{self._token}-{self._saves}")
        return Draft(self._directory, path, step, save, self._keep, self.keeps_older)

    def _in_background(self, write: Callable[[float], None], stall_s: float) -> None:
        try:
            write(stall_s)
        except Exception as error:
            if not getattr(error, "may_pass", False):
                log.error("%s", error)  # now, for there may be no further save to raise it from
            self._error = error

    def _write(
        self,
        savers: list["Saver"],
        prepared: list[Draft],
        run_step: int,
        started: float,
        stall_s: float | None,
    ) -> None:
        try:
            drafts.write_and_commit(prepared, self._collective)
        except CheckpointError as error:
            if error.may_pass and self._collective.rank == 0:
                log.warning("%s. It will be tried again", error)
            for saver in savers:
                saver.training.saved_step = -1
                saver._trigger.set_timer(at_most_s=_RETRY_LATER_S if error.may_pass else math.inf)
                if self._collective.rank == 0:
                    saver._directory.sweep_up()  # a full disk needs the room back
            raise
        self._collective.renew_patience()
        total_s = time.monotonic() - started
        for saver in savers:
            saver._trigger.set_timer(total_s if stall_s is None else stall_s, total_s)
            saver.keeps_older = False
        self._report_commit(run_step, total_s)

    def _report_commit(self, run_step: int, total_s: float) -> None:
        supervisor = link.current()
        if supervisor is None or self._collective.rank != 0:
            return
        supervisor.send(Saved(run_step, str(self._directory.path)))
        if total_s > supervisor.assignment.notice_s and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A save takes %.1f s, but the time limit gives only %d s of notice, so the last steps "
                "would be lost. Raise hydra.launcher.signal_delay_s, and timeout_min to at least twice that.",
                *(total_s, supervisor.assignment.notice_s),
            )


def _commit_rescued(draft: Draft, run_step: int, rank: int) -> None:
    if rank != 0:
        return
    with progress.own.busy():
        disk.insist(lambda: drafts.commit([draft]) if draft.path.exists() else None)
    if supervisor := link.current():
        supervisor.send(Saved(run_step, str(draft.directory.path)))


def _outlast_disk(save: Callable[[], None]) -> None:
    while True:
        try:
            return save()
        except CheckpointError as error:
            if not error.may_pass:
                raise
        with progress.own.busy():
            time.sleep(_RETRY_S)
