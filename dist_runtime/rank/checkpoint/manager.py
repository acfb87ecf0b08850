"""The one way in which a training loop saves and stops.

`Checkpointer` and the frameworks' callbacks each have a `CheckpointManager`, and differ only in the `Save`
that they hand it.
"""

import contextlib
import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import torch

from dist_runtime.errors import CheckpointError, Interrupted
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Listening
from dist_runtime.rank import link, stopping, stores, warnings
from dist_runtime.rank.checkpoint import tracing, trainings, writers
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.saver import Saver, Subject
from dist_runtime.rank.checkpoint.trigger import SaveTrigger
from dist_runtime.system import disk, files

log = logging.getLogger(__name__)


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


class CheckpointManager:
    """Owns one training's folder, save trigger, step count, `Saver` and stop sequence.

    Every rank makes one, and makes the same calls on it.
    Creating one starts the handling of stop signals, and marks the run as resumable.

    Args:
        devices: Those that the training uses.
        entries: The ids of a Checkpointer's entries, by name.
        may_be_foreign: Whether `path` may be another run's folder, or each node's copy of one.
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
        self._subject = subject
        self.collective = StoreCollective(
            *stores.of_this_run("checkpoints"), patience_s=disk.PATIENCE_S if link.current() else 0
        )
        self._trigger = SaveTrigger(options.every_steps, options.every_s, has_timer=self.collective.rank == 0)
        if supervisor := link.current():
            supervisor.send(Listening(can_resume=True))
        self.run, self._tracer = trainings.current(), tracing.tracer()
        # Rank 0's folder counts: under torchrun each rank has read the clock for its own ${now:...}.
        name, subfolder, token = self.collective.together(
            f"Using {path}",
            each=lambda: None,
            then=lambda _: (str(path), self._choose_subfolder(path, entries), uuid.uuid4().hex),
            answer=tuple[str, str, str],
        )
        self.directory = CheckpointDirectory((path if may_be_foreign else Path(name)) / subfolder)
        self.is_in_subfolder = bool(subfolder)
        self.saver = Saver(
            subject,
            self.directory,
            self.collective,
            self._trigger,
            keep=options.keep,
            devices=devices,
            token=token,
            entries=entries,
        )
        self.training = self.saver.training
        self.run.members.append(self.training)
        self._has_occupied = False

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
        self._trigger.begin(step, with_snapshots=self.saver.snapshotter is not None)

    def occupy(self) -> None:
        """Claim the folder for this training, ahead of its first save."""
        self._has_occupied = True
        self.saver.occupy()

    def inherit(self, is_done: bool) -> None:
        """Warn that the folder's checkpoints are another run's, and have them kept."""
        self.saver.keeps_older = True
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
            self.saver.snapshot()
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
        if self.saver.snapshotter is not None:
            self.saver.snapshotter.release(self.directory)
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
        self.saver.save_now([self.training, *companions])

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

    def _save_what_is_due(self) -> None:
        run = self.run
        self._await_companions()
        chosen = run.take_due(self.training)
        if run.must_stop:
            try:
                self.saver.await_writes()
            except CheckpointError:
                log.warning("Trying once more, since the run is stopping")
            self.saver.save_now(chosen)
            return
        try:
            self.saver.save(chosen, may_use_background=True)
        except CheckpointError as error:
            if not error.may_pass:
                raise
