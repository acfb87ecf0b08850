"""The one way in which a training loop saves and stops.

`Checkpointer` and the frameworks' callbacks each have a `CheckpointManager`, and differ only in the `Save`
that they hand it.
"""

import contextlib
import functools
import logging
import math
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

import torch

from dist_runtime.errors import CheckpointError, Interrupted
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Listening, Saved
from dist_runtime.rank import link, stopping, stores, usage, warnings
from dist_runtime.rank.checkpoint import drafts, occupancy, tracing, trainings, writers
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.drafts import Draft, Save
from dist_runtime.rank.checkpoint.node_memory import Label
from dist_runtime.rank.checkpoint.snapshotter import Snapshotter
from dist_runtime.rank.checkpoint.trainings import Training
from dist_runtime.rank.checkpoint.trigger import SaveTrigger
from dist_runtime.system import disk, files

log = logging.getLogger(__name__)

T = TypeVar("T")

_RETRY_S = 2  # after a save that the disk has refused, if training waits for it
_RETRY_LATER_S = 10  # and if it goes on


@dataclass(frozen=True)
class SaveOptions:
    """The arguments that `Checkpointer` and the callbacks share. Plain data, which Lightning may pickle."""

    every_steps: int | None
    every_s: float | None
    keep: int

    def __post_init__(self) -> None:
        every_steps = 1 if self.every_steps is None else self.every_steps
        for name, count in (("every_steps", every_steps), ("keep", self.keep)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number of 1 or more, not {count!r}.")
        if self.every_s is not None and not self.every_s > 0:
            raise ValueError(f"every_s must be a positive number of seconds, not {self.every_s!r}.")


class Subject(Protocol):
    """The state that a manager saves."""

    def prepare(self, collective: StoreCollective, may_use_background: bool, has_random_state: bool) -> Save:
        """The `Save` of the state as it is now. All ranks call it together."""

    def observe(self) -> tracing.Observation:
        """The state as `check_resume` compares it."""


class CheckpointManager:
    """Owns one training's folder, save trigger, commits and stop sequence.

    Every rank makes one, and makes the same calls on it.
    Creating one starts the handling of stop signals, and marks the run as resumable.

    Args:
        devices: Those that the training uses.
        entries: The ids of a Checkpointer's entries, by name.
        may_be_foreign: Whether `path` may be another run's folder, or each node's copy of one.

    Attributes:
        keeps_older: Set it to have the next save mark the earlier checkpoints, so that none is pruned.
        snapshotter: Set it before `begin` to have snapshots kept in node memory between the saves.
    """

    def __init__(
        self,
        options: SaveOptions,
        path: Path,
        subject: Subject,
        devices: Sequence[torch.device],
        *,
        entries: dict[str, int] | None = None,
        may_be_foreign: bool = False,
    ) -> None:
        self._keep, self._subject = options.keep, subject
        self._gpus = [device for device in devices if device.type == "cuda"]
        self.collective = StoreCollective(
            *stores.of_this_run("checkpoints"), patience_s=disk.PATIENCE_S if link.current() else 0
        )
        self._trigger = SaveTrigger(options.every_steps, options.every_s, has_timer=self.collective.rank == 0)
        if supervisor := link.current():
            supervisor.send(Listening(can_resume=True))
        self.run, self._tracer = trainings.current(), tracing.tracer()
        # Rank 0's folder counts: under torchrun each rank has read the clock for its own ${now:...}.
        name, subfolder, self._token = self.collective.together(
            f"Using {path}",
            each=lambda: None,
            then=lambda _: (str(path), self._choose_subfolder(path, entries), uuid.uuid4().hex),
            answer=tuple[str, str, str],
        )
        self.directory = CheckpointDirectory((path if may_be_foreign else Path(name)) / subfolder)
        self.is_in_subfolder = bool(subfolder)
        self.training = Training(weakref.ref(self), self.directory.path, entries)
        self.run.members.append(self.training)
        self.keeps_older = False
        self.snapshotter: Snapshotter | None = None
        self._saves = 0
        self._error: Exception | None = None
        self._has_warned = self._has_occupied = False

    def begin(self, step: int, check: Callable[[list[int]], None]) -> None:
        """Count on from this step, unless `check` raises on rank 0. It is given each rank's step."""
        run, training = self.run, self.training

        def skipped_steps(steps: list[int]) -> int:
            check(steps)
            return 0 if training.has_begun or training.is_read_only else self._count_skipped_steps(step)

        run.total += self.collective.together(
            f"Using {self.directory.path}", lambda: step, skipped_steps, int
        )
        run.begin(training, step)
        if not progress.own.beats:
            progress.own.resume_at(run.total or step)
        self._trigger.begin(step, with_snapshots=self.snapshotter is not None)

    def rescue(self, load: Callable[[Path], T | None]) -> T | None:
        """Load the snapshot that an earlier attempt has left in node memory, if it is newer than the disk."""
        if self.snapshotter is None:
            return None
        if self.training.has_begun or self.run.predecessor(self.training, self.directory.path):
            self.snapshotter.forget(self.directory)
            return None
        if (found := self.snapshotter.rescue(self.directory, self._keep)) is None:
            return None
        draft, label = found
        if (loaded := load(draft.path)) is not None:
            rank = self.collective.rank
            self.training.rescued = functools.partial(_commit_rescued, draft, label.run_step, rank)
        return loaded

    def occupy(self) -> None:
        """Note that this training writes into its folder. Rank 0 raises if another live run does."""
        self._has_occupied = True
        if self.collective.rank == 0:
            occupancy.occupy(self.directory.path)

    def inherit(self, is_done: bool) -> None:
        """Warn that the folder's checkpoints are another run's, and have them kept."""
        self.keeps_older = True
        outcome = "has no step left to do" if is_done else "saves into that folder"
        warnings.warn(
            f"{self.directory.path} holds another run's checkpoint, so this run goes on from its step and "
            f"{outcome}. To begin from it and leave it alone, pass it as start_from, and not as directory."
        )

    def expect(self, last_step: int) -> None:
        """Tell at which of its own steps the training will end."""
        progress.own.expect(self.run.total - self.training.counted + last_step)

    def step(self, step: int) -> bool:
        """Save if that is due, now that this many steps are done. True if it has saved in order to stop."""
        run, training = self.run, self.training
        if not self._has_occupied:
            self.occupy()
        if training.rescued is not None:
            training.commit_rescued()
        run.turns.note(training)
        training.step, training.stepped_at = step, run.turns.calls
        training.is_read_only = training.is_finished = False
        run.total += step - training.counted  # as `count` does, without the cost of a call
        training.counted = step
        progress.own.beat(run.total)
        if self._tracer is not None:
            self._trace(self._tracer)
        if (due := self._trigger.boundary(step)) == "snapshot":
            self._snapshot()
        elif due:
            training.is_due, run.is_due, run.must_stop = True, True, due == "stop"
        if not (run.is_due and run.turns.may_save(run.must_stop)):
            return False
        self._save_what_is_due()
        return run.must_stop

    def stop(self) -> NoReturn:
        """Leave, to go on from this step in a later attempt."""
        self.run.has_stopped = True
        stopping.answer(self.run.total)
        raise Interrupted

    def finish(self, step: int) -> None:
        """Note that the training's loop has ended at this step."""
        if self.training.rescued is not None:  # together, since any rank may read that checkpoint next
            doing = f"Saving in {self.directory.path}"
            self.collective.together(doing, self.training.commit_rescued, lambda _: None, type(None))
        if self.snapshotter is not None:
            self.snapshotter.release()
        self.training.step, self.training.is_finished = step, True
        if not self.training.is_read_only and self.training.counted != step:
            self.run.count(self.training)
            progress.own.beat(self.run.total)
            if self._tracer is not None:
                self._trace(self._tracer)
        # The check must also try what follows the loop, which a run that may yet finish goes on to.
        if self._tracer and self._tracer.has_asked_to_stop and self.training.saved_step == step:
            self.stop()

    def save(self, step: int) -> None:
        """Save this step and those that belong with it, and return once they are committed."""
        self.occupy()
        self.training.commit_rescued()
        self.training.step = step
        if not self.training.is_read_only:
            self.run.count(self.training)
        # One that never steps may be saved in the middle of the others' steps.
        self._await_companions()
        companions = self.run.companions(self.training) if self.training.has_stepped else []
        self._save_now([self.training, *companions])

    def save_apart(self, step: int, name: str) -> None:
        """Save this step under a name. That is no progress, since no attempt resumes from it."""
        directory, started = self.directory.named(name), time.monotonic()
        self.occupy()
        self.await_writes()

        def save() -> None:
            self._saves += 1
            prepared = self._subject.prepare(self.collective, False, True)
            draft = Draft(
                directory, directory.draft(f"{self._token}-{self._saves}"), step, prepared, None, False
            )
            drafts.write_and_commit([draft], self.collective)

        _outlast_disk(save)
        progress.own.count_saving(time.monotonic() - started)

    def await_writes(self) -> None:
        """Wait for the saves in the background. Raises CheckpointError if ours has failed."""
        writers.wait_for_all()
        error, self._error = self._error, None
        if error is not None and not isinstance(error, CheckpointError):
            raise CheckpointError(str(error)) from error
        if error is not None and not error.may_pass:
            raise error

    def _trace(self, tracer: tracing.Tracer) -> None:
        tracer.note(self.run.total, self._subject.observe(), self.run.members.index(self.training))

    def _choose_subfolder(self, path: Path, entries: dict[str, int] | None) -> str:
        """Where below `path` a Checkpointer saves, if another of the run has `path` itself.

        The subfolder is made at once, since a later attempt may skip that other one.
        """
        if entries is None:
            return ""
        own, is_needed = self.run.subfolder(path, entries)
        if is_needed:
            with contextlib.suppress(OSError):  # the folder may be read-only, for an evaluation
                own.mkdir(parents=True, exist_ok=True)
        return own.name if is_needed or own.is_dir() else ""

    def _count_skipped_steps(self, step: int) -> int:
        """The steps of the run's earlier trainings that this attempt has skipped.

        Without them, this one would long seem to make no progress. So they are kept on disk as it first
        begins.
        """
        path = self.directory.path / "earlier-steps.json"
        noted = files.read_if_present(path, int) or 0
        if step == 0 and self.run.total > noted:
            with contextlib.suppress(OSError):
                files.write(path, self.run.total)
        return max(0, noted - self.run.total)

    def _await_companions(self) -> None:
        """Who saves with us depends on whether their last save has worked, which every rank must know."""
        if len(self.run.members) > 1:
            writers.wait_for_all()

    def _snapshot(self) -> None:
        if self.snapshotter is None or self.run.turns.may_be_in_first or not self.run.is_alone(self.training):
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
        name, folder = f"{self._token}-{self._saves}", str(self.directory.path)
        return Label(name, folder, self.training.step, self.run.total, self.keeps_older, time.time())

    def _await_gpus(self) -> None:
        for device in self._gpus:
            torch.cuda.synchronize(device)  # a collective that is stuck must not pass for a slow save

    def _save_what_is_due(self) -> None:
        run = self.run
        self._await_companions()
        chosen = run.take_due(self.training)
        if run.must_stop:
            try:
                self.await_writes()
            except CheckpointError:
                log.warning("Trying once more, since the run is stopping")
            self._save_now(chosen)
            return
        try:
            self._save(chosen, may_use_background=True)
        except CheckpointError as error:
            if not error.may_pass:
                raise

    def _save_now(self, chosen: list[Training]) -> None:
        """Save in the foreground, and wait for a disk that refuses."""
        _outlast_disk(lambda: self._save(chosen, may_use_background=False))

    def _save(self, chosen: list[Training], may_use_background: bool) -> None:
        asked = time.monotonic()
        self.await_writes()
        managers = self._managers_of(chosen)
        self._await_gpus()
        started = time.monotonic()
        # The random state of this moment says nothing about a loop that has yet to take its first step.
        prepared = [
            each._prepare(may_use_background, each is self or each.training.step > 0) for each in managers
        ]
        write = functools.partial(self._write, managers, prepared, self.run.total, started)
        if prepared and all(draft.save.in_background for draft in prepared):
            writers.start(functools.partial(self._in_background, write, time.monotonic() - started))
        elif prepared:
            write(None)
        usage.note()
        progress.own.count_saving(time.monotonic() - asked)

    def _managers_of(self, chosen: list[Training]) -> list["CheckpointManager"]:
        """Those that are alive on every rank. One that the app has dropped is collected at any time."""
        if chosen == [self.training]:
            return [self]
        managers = [training.manager() for training in chosen]
        everywhere = self.collective.together(
            f"Saving in {self.directory.path}",
            each=lambda: [manager is not None for manager in managers],
            then=lambda by_rank: list(map(all, zip(*by_rank, strict=True))),
            answer=list[bool],
        )
        return [
            manager for manager, is_alive in zip(managers, everywhere, strict=True) if manager and is_alive
        ]

    def _prepare(self, may_use_background: bool, has_random_state: bool) -> Draft:
        self._saves += 1
        self.occupy()  # the disk may have refused that so far
        self._trigger.hold_timer()
        if may_use_background and self.snapshotter and self.run.is_alone(self.training):
            save = self.snapshotter.prepare(self._label())
        else:
            save = self._subject.prepare(self.collective, may_use_background, has_random_state)
        step = self.training.saved_step = self.training.step
        path = self.directory.draft(f"{self._token}-{self._saves}")
        return Draft(self.directory, path, step, save, self._keep, self.keeps_older)

    def _in_background(self, write: Callable[[float], None], stall_s: float) -> None:
        try:
            write(stall_s)
        except Exception as error:
            if not getattr(error, "may_pass", False):
                log.error("%s", error)  # now, for there may be no further save to raise it from
            self._error = error

    def _write(
        self,
        managers: list["CheckpointManager"],
        prepared: list[Draft],
        run_step: int,
        started: float,
        stall_s: float | None,
    ) -> None:
        try:
            drafts.write_and_commit(prepared, self.collective)
        except CheckpointError as error:
            if error.may_pass and self.collective.rank == 0:
                log.warning("%s. It will be tried again", error)
            for manager in managers:
                manager.training.saved_step = -1
                manager._trigger.set_timer(at_most_s=_RETRY_LATER_S if error.may_pass else math.inf)
                if self.collective.rank == 0:
                    manager.directory.sweep_up()  # a full disk needs the room back
            raise
        self.collective.renew_patience()
        total_s = time.monotonic() - started
        for manager in managers:
            manager._trigger.set_timer(total_s if stall_s is None else stall_s, total_s)
            manager.keeps_older = False
        self._report_commit(run_step, total_s)

    def _report_commit(self, run_step: int, total_s: float) -> None:
        supervisor = link.current()
        if supervisor is None or self.collective.rank != 0:
            return
        supervisor.send(Saved(run_step, str(self.directory.path)))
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
