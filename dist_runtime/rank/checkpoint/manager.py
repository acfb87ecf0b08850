"""The one way in which a training loop saves and stops.

`Checkpointer` and the frameworks' callbacks each have a `CheckpointManager`, and differ only in the `Save`
that they hand it. Every rank writes its files into a draft folder, which rank 0 then commits by one rename.
"""

import functools
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch

from dist_runtime.errors import CheckpointError, Interrupted
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Listening, Saved
from dist_runtime.rank import hydra_run, link, stopping, stores
from dist_runtime.rank.checkpoint import writers
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory
from dist_runtime.rank.checkpoint.trigger import SaveTrigger
from dist_runtime.system import files

log = logging.getLogger(__name__)

# The trainings that this process has finished: by folder, the run and its steps until then.
finished_trainings: dict[Path, tuple[object, int]] = {}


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


@dataclass(frozen=True)
class Save:
    """How one rank writes one checkpoint."""

    write: Callable[[Path], object]  # fills the draft, and returns JSON for `complete`
    # On rank 0, once all have written. Returns the per-rank entries that are alike on all ranks.
    complete: Callable[[Path, list[Any]], list[str]]
    in_background: bool = False
    has_collectives: bool = False  # `write` waits for the other ranks by itself


class CheckpointManager:
    """Owns one training's folder, save trigger, commits and stop sequence.

    Every rank makes one, and makes the same calls on it.
    Creating one starts the handling of stop signals, and marks the run as resumable.

    Args:
        prepare: Returns the `Save` of the current state, given whether it may be written in the background.
        devices: Those that the training uses.
        may_be_foreign: Whether `path` may be another run's folder, or each node's copy of one.
    """

    def __init__(
        self,
        options: SaveOptions,
        path: Path,
        prepare: Callable[[bool], Save],
        devices: Sequence[torch.device],
        *,
        may_be_foreign: bool = False,
    ) -> None:
        self._keep, self._prepare = options.keep, prepare
        self._gpus = [device for device in devices if device.type == "cuda"]
        self.collective = StoreCollective(*stores.of_this_run("checkpoints"))
        self._trigger = SaveTrigger(options.every_steps, options.every_s, has_timer=self.collective.rank == 0)
        if supervisor := link.current():
            supervisor.send(Listening(can_resume=True))
        # Rank 0's folder counts: under torchrun each rank has read the clock for its own ${now:...}.
        name, self._token, self._earlier_steps = self.collective.together(
            f"Using {path}",
            each=lambda: None,
            then=lambda _: (str(path), uuid.uuid4().hex, 0 if may_be_foreign else _count_earlier_steps(path)),
            answer=tuple[str, str, int],
        )
        self.directory = CheckpointDirectory(path if may_be_foreign else Path(name))
        self._saves = 0
        self._error: Exception | None = None
        self._has_warned = False

    def begin(self, step: int, check: Callable[[list[int]], None]) -> None:
        """Count on from this step, unless `check` raises on rank 0. It is given each rank's step."""
        self.collective.together(f"Using {self.directory.path}", lambda: step, check, type(None))
        progress.own.resume_at(self._earlier_steps + step)
        self._trigger.begin(step)

    def step(self, step: int) -> bool:
        """Save if that is due, now that this many steps are done. True if it has saved in order to stop."""
        progress.own.beat(self._earlier_steps + step)
        due = self._trigger.boundary(step)
        if due == "stop":
            try:
                self.await_writes()
            except CheckpointError:
                log.warning("Trying once more, since the run is stopping")
        if due:
            self.save(step, may_use_background=due == "save")
        return due == "stop"

    def stop(self, step: int) -> NoReturn:
        """Leave, to go on from this step in a later attempt."""
        stopping.answer(self._earlier_steps + step)
        raise Interrupted

    def finish(self, step: int) -> None:
        """Note that the training has ended, so that the run's next one counts on from here."""
        progress.own.beat(total := self._earlier_steps + step)
        finished_trainings[self.directory.path] = hydra_run.identity(), total

    def save(self, step: int, *, may_use_background: bool = False) -> None:
        """Save this step. Unless it is written in the background, it is committed on return."""
        asked = time.monotonic()
        self.await_writes()
        for device in self._gpus:
            torch.cuda.synchronize(device)  # a collective that is stuck must not pass for a slow save
        started = time.monotonic()
        self._saves += 1
        self._trigger.hold_timer()
        with progress.own.busy():
            save = self._prepare(may_use_background)
        if save.in_background:
            stall_s = time.monotonic() - started
            writers.start(functools.partial(self._write_in_background, save, step, started, stall_s))
        else:
            self._write(save, step, started, stall_s=None)
        progress.own.count_saving(time.monotonic() - asked)

    def await_writes(self) -> None:
        """Wait for the saves in the background. Raises CheckpointError if ours has failed."""
        writers.wait_for_all()
        error, self._error = self._error, None
        if isinstance(error, CheckpointError):
            raise error
        if error is not None:
            raise CheckpointError(str(error)) from error

    def _write_in_background(self, save: Save, step: int, started: float, stall_s: float) -> None:
        try:
            self._write(save, step, started, stall_s)
        except Exception as error:
            log.error("%s", error)  # now, for there may be no further save to raise it from
            self._error = error

    def _write(self, save: Save, step: int, started: float, stall_s: float | None) -> None:
        try:
            self._write_and_commit(save, step)
        except CheckpointError:
            if self.collective.rank == 0:
                self.directory.sweep_up()  # a full disk needs the room back
            raise
        finally:
            total_s = time.monotonic() - started
            self._trigger.set_timer(total_s if stall_s is None else stall_s, total_s)
        self._report_commit(step, total_s)

    def _write_and_commit(self, save: Save, step: int) -> None:
        doing = f"Saving step {step} in {self.directory.path}"
        draft = self.directory.draft(f"{self._token}-{self._saves}")
        make_draft = functools.partial(draft.mkdir, parents=True, exist_ok=True)

        def write() -> object:
            make_draft()
            return save.write(draft)

        def commit(reports: list[Any]) -> None:
            self.directory.refuse_later(step)
            self.directory.commit(draft, step, self.collective.world_size, save.complete(draft, reports))
            self.directory.prune(self._keep)

        if not save.has_collectives:
            self.collective.together(doing, write, commit, type(None))
            return
        self.collective.together(doing, make_draft, lambda _: None, type(None))
        # Outside `together`: a rank that failed would wait there for those in the framework's barrier.
        with progress.own.busy():
            report = save.write(draft)
        self.collective.together(doing, lambda: report, commit, type(None))

    def _report_commit(self, step: int, total_s: float) -> None:
        supervisor = link.current()
        if supervisor is None or self.collective.rank != 0:
            return
        supervisor.send(Saved(self._earlier_steps + step))
        if total_s > supervisor.assignment.notice_s and not self._has_warned:
            self._has_warned = True
            log.warning(
                "A save takes %.1f s, but the time limit gives only %d s of notice, so the last steps "
                "would be lost. Raise hydra.launcher.signal_delay_s, and timeout_min to at least twice that.",
                *(total_s, supervisor.assignment.notice_s),
            )


def _count_earlier_steps(folder: Path) -> int:
    """The steps of the run's earlier trainings, without which this one would long seem to make no progress.

    They are kept on disk, since a later attempt may skip those trainings.
    """
    earlier = {
        each: steps for each, (run, steps) in finished_trainings.items() if run is hydra_run.identity()
    }
    if folder in earlier:
        raise CheckpointError(
            "it is that of a training which this run has finished, so this one would resume from it. "
            "Give each its own: ResumeCallback(directory=...)."
        )
    path, steps = folder / "earlier-steps.json", max(earlier.values(), default=0)
    if steps > (noted := files.read_if_present(path, int) or 0):
        files.write(path, steps)
    return max(steps, noted)
