"""What the two callbacks share. The framework writes its own format, and a `CheckpointManager` commits it."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Protocol

import torch
from torch import nn

from dist_runtime.compat import ddp
from dist_runtime.errors import CheckpointError
from dist_runtime.integrations import _versions
from dist_runtime.protocol import progress
from dist_runtime.rank import hydra_run, warnings
from dist_runtime.rank.checkpoint import digests, drafts, tracing
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory, step_of
from dist_runtime.rank.checkpoint.drafts import Save, Written
from dist_runtime.rank.checkpoint.manager import CheckpointManager, SaveOptions
from dist_runtime.rank.checkpoint.shared import SharedModule
from dist_runtime.system import files

_DDP_FILE = "ddp.json"

_asked_for: set[Path] = set()  # the folders whose `latest()` this process has called


class Framework(Protocol):
    """One training of a framework, as its callback presents it."""

    how_to_resume: str

    @property
    def model(self) -> nn.Module: ...

    def write(self, draft: Path) -> None:
        """Fill a folder with the framework's checkpoint. All ranks call it together."""

    def observe(self) -> tracing.Observation: ...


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
        hydra_run.check_launcher_is_used()
        self._path = tracing.folder_for(
            hydra_run.output_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        )

    def _latest(self) -> Path | None:
        """The newest whole checkpoint. It needs no other rank, as the framework has no group yet."""
        _asked_for.add(self._path)
        with progress.own.busy():
            return CheckpointDirectory(self._path).newest_whole()[0]


class FrameworkLoop:
    """Saves and stops a framework's training loop, which tells its steps and restores itself.

    Every rank makes one, once the framework has started its group.
    """

    def __init__(self, callback: BaseCallback, framework: Framework, device: torch.device) -> None:
        self._framework = framework
        self.manager = CheckpointManager(callback._options, callback._path, self, [device])
        self._step: int | None = None
        earlier = self.manager.run.members
        if any(each.is_finished and each.folder == self.manager.directory.path for each in earlier):
            raise CheckpointError(
                f"{self.manager.directory.path} is that of a training which this run has finished, so this "
                "one would resume from it. Give each its own: ResumeCallback(directory=...)."
            )
        if callback._path not in _asked_for:
            warnings.warn(
                "ResumeCallback saves, but the app has not asked for its latest(), so this run could not go "
                f"on after an interruption. {framework.how_to_resume}."
            )
        if self.manager.collective.world_size > 1:
            ddp.watch(warnings.warn)

    def boundary(self, step: int) -> None:
        """Save or stop if that is due. Call it wherever the loop could be taken up again."""
        before, self._step = self._step, step
        if before is None:
            self.manager.begin(step, self._check_start)
            self._resume_ddp(step)
        elif step != before and self.manager.step(step):
            self.manager.stop()

    def prepare(self, *_: object) -> Save:
        return Save(self._write, self._complete, has_collectives=True)

    def observe(self) -> tracing.Observation:
        return self._framework.observe()

    def _write(self, draft: Path) -> Written:
        self._framework.write(draft)
        return Written(digests.are_finite(each for each in self._parameters().values() if each.requires_grad))

    def _complete(self, draft: Path) -> None:
        if learned := ddp.capture(self._parameters()):
            files.write(draft / _DDP_FILE, learned)
        for path in draft.rglob("*"):  # the framework may not have
            drafts.sync(path)

    def _resume_ddp(self, step: int) -> None:
        newest = self.manager.directory.newest_first()[:1]
        if newest and step_of(newest[0]) == step:
            learned = files.read_if_present(newest[0] / _DDP_FILE, dict[str, ddp.Saved])
            ddp.apply(self._parameters(), learned or {})

    def _parameters(self) -> dict[str, torch.Tensor]:
        return SharedModule(self._framework.model).parameters()

    def _check_start(self, steps: list[int]) -> None:
        directory, how_to_resume = self.manager.directory, self._framework.how_to_resume
        newest, damage = directory.newest_whole(trusted_step=steps[0])
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks start at steps {sorted(set(steps))}. {how_to_resume}")
        if newest is not None and step_of(newest) > steps[0]:
            raise CheckpointError(
                f"training starts at step {steps[0]}, but it holds {newest.name}. {how_to_resume}"
            )
        directory.pass_over(damage)
        directory.sweep_up()
