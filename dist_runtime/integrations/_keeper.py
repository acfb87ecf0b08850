"""What the callbacks share. The framework writes its own format into a draft, and we commit it."""

import functools
import os
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import ClassVar

from dist_runtime.errors import CheckpointError, Interrupted
from dist_runtime.integrations import _versions
from dist_runtime.protocol import progress
from dist_runtime.rank import hydra_run, stopping, stores
from dist_runtime.rank.checkpoint import directory as directories
from dist_runtime.rank.checkpoint.collective import StoreCollective
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory, Damaged
from dist_runtime.rank.checkpoint.trigger import SaveTrigger, check_arguments
from dist_runtime.system import files

# The trainings that this process has finished: by folder, the run and its steps until then.
finished: dict[CheckpointDirectory, tuple[object, int]] = {}


@dataclass(frozen=True)
class Options:
    """Plain data, since Lightning pickles callbacks for the processes that it spawns."""

    every_steps: int | None
    every_s: float | None
    keep: int
    directory: CheckpointDirectory


class Saving:
    """The arguments of both callbacks."""

    _frameworks: ClassVar[Sequence[ModuleType]]

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_s: float | None = None,
        keep: int = 2,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        _versions.require_one_of(*self._frameworks)
        check_arguments(every_steps, every_s, keep)
        hydra_run.refuse_ignored_launcher()
        path = hydra_run.output_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        self._options = Options(every_steps, every_s, keep, CheckpointDirectory(path))


def latest(directory: CheckpointDirectory) -> Path | None:
    """The newest whole checkpoint. It needs no other rank, for the framework has yet to start its group."""
    return _look(directory)[0]


def _look(directory: CheckpointDirectory) -> tuple[Path | None, dict[Path, str]]:
    damage = {}
    for checkpoint in directory.newest_first():
        try:
            directories.check_whole(checkpoint)
        except Damaged as damaged:
            damage[checkpoint] = str(damaged)
        else:
            return checkpoint, damage
    if damage:
        raise directory.unreadable(damage)
    return None, damage


class Keeper:
    """One training loop's saves. Make it on every rank, once the framework has started its group."""

    def __init__(self, options: Options, how_to_resume: str) -> None:
        self._keep, self._how_to_resume = options.keep, how_to_resume
        self.collective = StoreCollective(*stores.of_this_run("checkpoints"))
        # Under torchrun each rank has read the clock for its own ${now:...} folder.
        path, self._token = self.collective.together(
            f"Using {options.directory.path}",
            each=lambda: None,
            then=lambda _: (str(options.directory.path), uuid.uuid4().hex),
            answer=tuple[str, str],
        )
        self.directory = CheckpointDirectory(Path(path))
        earlier = {
            directory: steps for directory, (run, steps) in finished.items() if run is hydra_run.identity()
        }
        if self.directory in earlier:
            raise CheckpointError(
                f"{path} is that of a training which this run has finished, so this one would resume from "
                "it. Give each its own: ResumeCallback(directory=...)."
            )
        self._earlier_steps = self.collective.together(
            f"Using {path}",
            lambda: None,
            lambda _: self._count_earlier(max(earlier.values(), default=0)),
            int,
        )
        self._trigger = SaveTrigger(
            options.every_steps, options.every_s, self.collective.rank == 0, self._earlier_steps
        )
        self._step: int | None = None

    def boundary(self, step: int, write: Callable[[Path], None]) -> None:
        """Call it wherever the loop could be taken up again. `write` fills a folder, on every rank."""
        before, self._step = self._step, step
        if before is None:
            self.collective.together(
                f"Using {self.directory.path}", lambda: step, self._check_start, type(None)
            )
            self._trigger.begin(step)
        elif step != before and (due := self._trigger.boundary(step)):
            self._save(step, write)
            if due == "stop":
                stopping.answer(self._earlier_steps + step)
                raise Interrupted

    def finish(self, step: int) -> None:
        progress.own.beat(total := self._earlier_steps + step)
        finished[self.directory] = hydra_run.identity(), total

    def _count_earlier(self, steps: int) -> int:
        """Without them, a second training would make no progress until it had caught up with the first.

        They are kept on disk, since a later attempt may skip the first.
        """
        path = self.directory.path / "earlier-steps.json"
        if steps > (noted := files.read_if_present(path, int) or 0):
            files.write(path, steps)
        return max(steps, noted)

    def _check_start(self, steps: list[int]) -> None:
        newest, damage = _look(self.directory)
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks start at steps {sorted(set(steps))}. {self._how_to_resume}")
        if newest is not None and directories.step_of(newest) > steps[0]:
            raise CheckpointError(
                f"training starts at step {steps[0]}, but it holds {newest.name}. {self._how_to_resume}"
            )
        self.directory.pass_over(damage)
        self.directory.sweep_up()

    def _save(self, step: int, write: Callable[[Path], None]) -> None:
        started, doing = time.monotonic(), f"Saving step {step} in {self.directory.path}"
        draft = self.directory.draft(f"{self._token}-{step}")
        make = functools.partial(draft.mkdir, parents=True, exist_ok=True)
        self.collective.together(doing, make, lambda _: None, type(None))
        # Outside `together`: a rank that failed would wait there for those in the framework's barrier.
        with progress.own.busy():
            write(draft)
        self.collective.together(doing, lambda: None, lambda _: self._commit(draft, step), type(None))
        total_s = time.monotonic() - started
        progress.own.count_saving(total_s)
        self._trigger.set_timer(total_s, total_s)
        self._trigger.committed(step, total_s)

    def _commit(self, draft: Path, step: int) -> None:
        self.directory.refuse_later(step)
        directories.flush(draft)
        self.directory.commit(draft, step, self.collective.world_size, alike=[])
        self.directory.prune(self._keep)
