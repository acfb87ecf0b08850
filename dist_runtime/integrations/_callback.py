"""What the two callbacks share. The framework writes its own format, and a `CheckpointManager` commits it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from dist_runtime.compat import ddp
from dist_runtime.errors import CheckpointError
from dist_runtime.integrations import _versions
from dist_runtime.protocol import progress
from dist_runtime.rank import hydra_run, link, warnings
from dist_runtime.rank.checkpoint import digests, drafts, integrity, randomness, tracing
from dist_runtime.rank.checkpoint.directory import CheckpointDirectory, find, first_whole, step_of
from dist_runtime.rank.checkpoint.drafts import Save, Written
from dist_runtime.rank.checkpoint.hyperparameters import Hyperparameters, are_changed_on_purpose, is_scheduler
from dist_runtime.rank.checkpoint.manager import CheckpointManager, SaveOptions
from dist_runtime.rank.checkpoint.optimizers import Notes, loading_with, note_as_built, notes_on
from dist_runtime.rank.checkpoint.shared import SharedModule
from dist_runtime.rank.metric_log import is_name, log_metrics
from dist_runtime.system import files

_DDP_FILE = "ddp.json"
_HYPERPARAMETERS_FILE = "hyperparameters.json"
_OPTIMIZERS_FILE = "optimizers.json"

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
        start_from: str | os.PathLike[str] | None = None,
    ) -> None:
        _versions.require_one_of(*self._frameworks)
        self._options = SaveOptions(every_steps, every_s, keep)
        self._start_from = Path(start_from).absolute() if start_from else None
        hydra_run.check_launcher_is_used()
        self._path = tracing.folder_for(
            hydra_run.output_dir() / "checkpoints" if directory is None else Path(directory).absolute()
        )

    def _latest(self) -> Path | None:
        """The newest whole checkpoint. It needs no other rank, as the framework has no group yet."""
        _asked_for.add(self._path)
        with progress.own.busy():
            own = CheckpointDirectory(self._path).newest_whole()[0]
            return own if own or self._start_from is None else first_whole(find(self._start_from))


class Resumption:
    """The checkpoint that a framework is about to load, and the settings as the app has built them before.

    Call `finish` once it is loaded.
    """

    def __init__(
        self, callback: BaseCallback, inside: str | None, optimizers: Sequence[Any], schedulers: Sequence[Any]
    ) -> None:
        self.built = Hyperparameters(
            {f"optimizer {number}": each for number, each in enumerate(optimizers)},
            {f"scheduler {number}": each for number, each in enumerate(schedulers) if is_scheduler(each)},
            {},
        )
        self._optimizers, self._loading = list(optimizers), contextlib.ExitStack()
        for optimizer in optimizers:
            note_as_built(optimizer)
        self.checkpoint = Path(inside).parent if inside and is_sealed(inside) else None
        self.is_in_anothers_folder = self.has_new_settings = False
        if self.checkpoint is None:
            return
        notes = files.read_if_present(self.checkpoint / _OPTIMIZERS_FILE, list[Notes])
        for optimizer, its_notes in zip(optimizers, notes or [], strict=False):
            self._loading.enter_context(loading_with(optimizer, its_notes))
        earlier = files.read_if_present(self.checkpoint / _HYPERPARAMETERS_FILE, dict[str, Any])
        run, saved_by = hydra_run.output_dir(), integrity.read_manifest(self.checkpoint).run
        is_in_place = self.checkpoint.parent == callback._path
        is_foreign = saved_by not in (None, str(run)) and not self.checkpoint.is_relative_to(run)
        is_new_start = callback._start_from is not None and not is_in_place
        if is_foreign and is_in_place:
            self.is_in_anothers_folder = bool(link.current()) or self.checkpoint.is_relative_to(str(saved_by))
        if is_new_start or are_changed_on_purpose() or (self.is_in_anothers_folder and earlier is not None):
            self.has_new_settings = True
            self._loading.enter_context(self.built.outlasting(earlier))
        elif is_in_place:
            self.built.warn_of_changes(earlier or {})

    def finish(self) -> None:
        self._loading.close()

    def write(self, draft: Path) -> None:
        """Add to a new checkpoint what the next resumption needs."""
        files.write(draft / _HYPERPARAMETERS_FILE, self.built.values)
        if any(notes := list(map(notes_on, self._optimizers))):
            files.write(draft / _OPTIMIZERS_FILE, notes)


def pass_on(logged: Mapping[str, Any], step: int) -> None:
    """Give `log_metrics` the numbers among what a trainer logs."""
    metrics = {
        name: value
        for name, value in logged.items()
        if name != "step"
        and is_name(name)
        and (isinstance(value, Real) or (type(value) is torch.Tensor and value.numel() == 1))
    }
    if metrics:
        log_metrics(metrics, step)


def is_sealed(inside: str | None) -> bool:
    """Whether a framework's file or folder is that of one of our checkpoints."""
    return bool(inside) and (Path(str(inside)).parent / integrity.MANIFEST).is_file()


class FrameworkLoop:
    """Saves and stops a framework's training loop, which tells its steps and restores itself.

    Every rank makes one, once the framework has started its group.

    Attributes:
        resumption: Set it before the first boundary.
    """

    def __init__(self, callback: BaseCallback, framework: Framework, device: torch.device) -> None:
        self._framework = framework
        self.manager = CheckpointManager(callback._options, callback._path, self, [device])
        self._step: int | None = None
        self.resumption: Resumption | None = None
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
            self._take_up(step)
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
        if self.resumption is not None:
            self.resumption.write(draft)
        for path in draft.rglob("*"):  # the framework may not have
            drafts.sync(path)

    def _take_up(self, step: int) -> None:
        randomness.warn_of_cudnn_dropout(self._framework.model.modules())
        self.manager.occupy()
        newest = [path for path in self.manager.directory.newest_first()[:1] if step_of(path) == step]
        if checkpoint := (self.resumption and self.resumption.checkpoint) or next(iter(newest), None):
            learned = files.read_if_present(checkpoint / _DDP_FILE, dict[str, ddp.Saved])
            ddp.apply(self._parameters(), learned or {})
        if self.resumption and self.resumption.is_in_anothers_folder:
            self.manager.inherit(is_done=False)

    def _parameters(self) -> dict[str, torch.Tensor]:
        return SharedModule(self._framework.model).parameters()

    def _check_start(self, steps: list[int]) -> None:
        directory, how_to_resume = self.manager.directory, self._framework.how_to_resume
        self.manager.occupy()  # first, or the drafts that are swept up could be a live run's
        newest, damage = directory.newest_whole(trusted_step=steps[0])
        if len(set(steps)) > 1:
            raise CheckpointError(f"the ranks start at steps {sorted(set(steps))}. {how_to_resume}")
        if newest is not None and step_of(newest) > steps[0]:
            raise CheckpointError(
                f"training starts at step {steps[0]}, but it holds {newest.name}. {how_to_resume}"
            )
        directory.pass_over(damage)
        directory.sweep_up()
