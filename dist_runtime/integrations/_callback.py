"""What the two callbacks share. The framework writes its own format, and a `CheckpointManager` commits it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import ClassVar

import torch

from dist_runtime.errors import CheckpointError
from dist_runtime.integrations import _versions
from dist_runtime.rank import hydra_run
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory, flush, step_of
from dist_runtime.rank.checkpoint.manager import CheckpointManager, Save, SaveOptions


class BaseCallback:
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
        self._options = SaveOptions(every_steps, every_s, keep)
        hydra_run.refuse_ignored_launcher()
        self._path = (
            hydra_run.output_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        )

    def _latest(self) -> Path | None:
        """The newest whole checkpoint. It needs no other rank, as the framework has no group yet."""
        return CheckpointDirectory(self._path).newest_whole()[0]

    def _start_training(
        self, write: Callable[[Path], None], device: torch.device, how_to_resume: str
    ) -> "Training":
        """Begin to manage a training's saves, in which `write` fills a folder.

        Call it on every rank, once the framework has started its group.
        """
        save = Save(write, _sync_files, has_collectives=True)
        return Training(CheckpointManager(self._options, self._path, lambda _: save, [device]), how_to_resume)


class Training:
    """One training loop of a framework, which tells its steps and has restored itself."""

    def __init__(self, manager: CheckpointManager, how_to_resume: str) -> None:
        self.manager, self._how_to_resume = manager, how_to_resume
        self._step: int | None = None

    def boundary(self, step: int) -> None:
        """Save or stop if that is due. Call it wherever the loop could be taken up again."""
        before, self._step = self._step, step
        if before is None:
            self.manager.begin(step, self._check_start)
        elif step != before and self.manager.step(step):
            self.manager.stop(step)

    def _check_start(self, steps: list[int]) -> None:
        directory = self.manager.directory
        newest, damage = directory.newest_whole()
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks start at steps {sorted(set(steps))}. {self._how_to_resume}")
        if newest is not None and step_of(newest) > steps[0]:
            raise CheckpointError(
                f"training starts at step {steps[0]}, but it holds {newest.name}. {self._how_to_resume}"
            )
        directory.pass_over(damage)
        directory.sweep_up()


def _sync_files(draft: Path, _reports: object) -> list[str]:
    flush(draft)
    return []
