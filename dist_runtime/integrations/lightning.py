"""`ResumeCallback` for the Trainer of `lightning` and of `pytorch_lightning`.

Lightning's hooks all lie inside a batch, and a checkpoint from one resumes with a batch, a validation or a
scheduler step too many or too few. So we save between two turns of its epoch loop, where all counters
agree, and a resumed run takes that turn as if nothing had happened.
"""

import contextlib
import functools
import importlib
import importlib.util
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dist_runtime.compat import guards, internals, lightning, sigterm
from dist_runtime.integrations import _callback, _lightning_logs, _versions
from dist_runtime.integrations._lightning_data import Feed
from dist_runtime.integrations._lightning_module import ModuleState
from dist_runtime.protocol import progress
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import integrity, metric_sums, serialisation, tracing
from dist_runtime.rank.checkpoint.saving import rank_file

__all__ = ["ResumeCallback"]

_FILE = "lightning.ckpt"
_BATCHES_BEFORE_WARNING = 100

_PACKAGES = [
    importlib.import_module(name)
    for name in ("lightning", "pytorch_lightning")
    if importlib.util.find_spec(name)
]
if not _PACKAGES:
    raise ModuleNotFoundError("ResumeCallback needs Lightning: pip install lightning", name="lightning")

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Each of the two packages accepts only its own class.
    _Callback = type("_Callback", tuple(package.Callback for package in _PACKAGES), {})


class ResumeCallback(_callback.BaseCallback, _Callback):
    """Saves as `fit` trains and when the run must stop. Pass `latest()` to `fit` as `ckpt_path`.

    The arguments are those of `Checkpointer`. A step is one of `trainer.global_step`.
    """

    _frameworks = _PACKAGES
    _fit: "_Fit | None" = None

    def latest(self) -> str | None:
        """The newest whole checkpoint. In a run that has yet to save, that of `start_from`, or None."""
        checkpoint = self._latest()
        return str(checkpoint / _FILE) if checkpoint else None

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        self._end_fit()  # Lightning calls no teardown after an exception
        if stage == "fit":
            # The two packages may be of different ages.
            package = next(each for each in _PACKAGES if isinstance(trainer, each.Trainer))
            _versions.require_one_of(package)
            prefix = "lightning.pytorch" if package.__name__ == "lightning" else package.__name__
            guards.check(
                *(each.in_package("lightning.pytorch", prefix) for each in internals.LIGHTNING_CALLBACK)
            )
            lightning.check_world(trainer.strategy)
            self._fit = _Fit(trainer, self)

    def on_fit_start(self, trainer: Any, pl_module: object) -> None:
        if self._fit is not None:
            self._fit.note_settings(trainer.ckpt_path)

    def on_train_start(self, trainer: Any, pl_module: object) -> None:
        if self._fit is not None and self._fit.loop.resumption is not None:
            self._fit.loop.resumption.finish()

    def on_train_end(self, trainer: Any, pl_module: object) -> None:
        if self._fit is not None:
            self._fit.manager.finish(trainer.global_step)

    def on_validation_end(self, trainer: Any, pl_module: object) -> None:
        if self._fit is None:  # within `fit` they are passed on as they are logged
            _callback.pass_on(trainer.callback_metrics, trainer.global_step)

    on_test_end = on_validation_end

    def on_load_checkpoint(self, trainer: object, pl_module: object, checkpoint: dict[str, Any]) -> None:
        if self._fit is not None:
            self._fit.keep_best_models(checkpoint.get("callbacks", {}))

    def teardown(self, trainer: object, pl_module: object, stage: str) -> None:
        self._end_fit()

    def on_exception(self, trainer: object, pl_module: object, exception: BaseException) -> None:
        self._end_fit()

    def on_train_batch_end(self, *_: object, **__: object) -> None:
        progress.own.keep_alive()
        if self._fit is not None:
            self._fit.after_batch()

    def _still_alive(self, *_: object, **__: object) -> None:
        progress.own.keep_alive()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _still_alive

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fit": None}

    def _end_fit(self) -> None:
        if self._fit is not None:
            self._fit.patches.close()
        self._fit = None


class _Fit:
    """One call of `fit`, with our steps put into that Trainer's loops."""

    how_to_resume = "Pass ckpt_path=callback.latest() to fit()"

    def __init__(self, trainer: Any, callback: ResumeCallback) -> None:
        self._trainer, self._callback, self._feed = trainer, callback, Feed(trainer)
        self.loop = _callback.FrameworkLoop(callback, self, trainer.strategy.root_device)
        self.manager = self.loop.manager
        self._module_state: ModuleState  # from the first epoch's start
        self._may_remake = True  # the loaders, as they were at the checkpoint
        self._epoch: int | None = None  # of the last batch
        self._sums: dict[str, dict[str, Any]] = {}  # restored, for values that have yet to be logged again
        self._batches, self._accumulation = 0, trainer.accumulate_grad_batches
        self._placed_by_logger = [
            each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", "") is None
        ]
        self.patches = contextlib.ExitStack()
        loop = trainer.fit_loop
        for owner, name, around in (
            (trainer._signal_connector, "register_signal_handlers", sigterm.keeping_sigterm),
            (trainer.strategy, "load_checkpoint", self._load),
            (loop, "setup_data", self._set_up_data),
            (loop, "on_advance_start", self._before_epoch),
            (loop, "_load_combined_loader_states", self._before_first_iter),
            (loop.epoch_loop, "on_run_start", self._feed.around_epoch_start),
            (loop.epoch_loop, "advance", self._before_batch),
            (trainer._logger_connector, "log_metrics", self._pass_on),
        ):
            self._patch(owner, name, around, is_in_use=lambda: callback in trainer.callbacks)

    @property
    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._trainer.lightning_module
        return model

    def observe(self) -> tracing.Observation:
        trainer, modules = self._trainer, dict(self.model.named_modules())
        state = {
            # Not state_dict(), which under FSDP gathers.
            "model": dict([*self.model.named_parameters(), *self.model.named_buffers()]),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "metrics": metric_sums.capture(modules),
        }
        return tracing.Observation(state, self._epoch)

    def note_settings(self, ckpt_path: str | None) -> None:
        """Call it once the optimizers are built, and before they are restored."""
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        self.loop.resumption = _callback.Resumption(
            self._callback, ckpt_path, self._trainer.optimizers, schedulers
        )

    def after_batch(self) -> None:
        if self._sums:
            _lightning_logs.add_sums(self._trainer, self._sums)

    def keep_best_models(self, states: dict[str, Any]) -> None:
        """Point each ModelCheckpoint at its earlier folder.

        A logger makes a new version_N per attempt, and there ModelCheckpoint would forget its best.
        """
        for callback in self._placed_by_logger if self._is_our_checkpoint(self._trainer.ckpt_path) else ():
            if os.path.isdir(earlier := states.get(callback.state_key, {}).get("dirpath") or ""):
                callback.dirpath = earlier

    def _patch(self, owner: object, name: str, around: Any, is_in_use: Callable[[], bool]) -> None:
        original = getattr(owner, name)
        # The Tuner takes all callbacks out while it tries learning rates and batch sizes in these loops.
        patched = functools.partial(around, original)
        setattr(owner, name, lambda *args, **kwargs: (patched if is_in_use() else original)(*args, **kwargs))
        self.patches.callback(delattr, owner, name)

    def _load(self, load: Callable[..., object], path: str, **options: object) -> object:
        if self._trainer.strategy.restore_checkpoint_after_setup:  # as with FSDP: the path is known only now
            self.note_settings(path)
        # torch's safe loader refuses a DictConfig among the hyperparameters, and this file is our own.
        if _callback.is_sealed(path) and "weights_only" in options:  # Lightning uses it from 2.6 on
            options["weights_only"] = False
        return load(path, **options)

    def _is_our_checkpoint(self, path: str | None) -> bool:
        return Path(path or "").parent.parent == self.manager.directory.path

    def _pass_on(
        self, to_loggers: Callable[..., None], metrics: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        _callback.pass_on(metrics, self._trainer.global_step)
        to_loggers(metrics, *args, **kwargs)

    def _set_up_data(self, set_up: Callable[[], None]) -> None:
        trainer = self._trainer
        saved = None
        # Not before the loops are restored, where estimated_stepping_batches counts the first epoch's loader.
        if trainer.reload_dataloaders_every_n_epochs and trainer.fit_loop.restarting and self._may_remake:
            saved, self._may_remake = self._load_own(), False
        self._feed.around_setup(set_up, saved and saved["feed"])

    def _before_epoch(self, start: Callable[[], None]) -> None:
        if not self._batches:
            self._module_state = ModuleState(self.model)
        start()

    def _before_first_iter(self, load_rank_0s_states: Callable[[], None]) -> None:
        if self._own_file() is None:
            load_rank_0s_states()
        self._feed.note_new_loaders()

    def _before_batch(self, advance: Callable[[object], None], fetcher: object) -> None:
        if not self._batches:
            self._take_up()
        self._batches += 1
        if self._batches == _BATCHES_BEFORE_WARNING * self._accumulation and not self._trainer.global_step:
            warnings.warn(
                f"trainer.global_step is still 0 after {self._batches} batches, so nothing is saved. Step "
                "the optimizers that self.optimizers() returns, and not the raw ones."
            )
        self.loop.boundary(self._trainer.global_step)
        if self._batches == 1 and (last_step := self._last_step()):
            self.manager.expect(last_step)
        if self._epoch not in (None, self._trainer.current_epoch):
            self._sums.clear()
        self._epoch = self._trainer.current_epoch
        advance(fetcher)

    def _last_step(self) -> int | None:
        """An estimate. The Trainer's own can set the loaders up again."""
        trainer = self._trainer
        per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
        by_epochs = per_epoch * trainer.max_epochs if (trainer.max_epochs or -1) > 0 else math.inf
        last = min(by_epochs, trainer.max_steps if trainer.max_steps > 0 else math.inf)
        return math.ceil(last) if math.isfinite(last) else None

    def _take_up(self) -> None:
        trainer, saved = self._trainer, self._load_own()
        if saved is None:
            if trainer.ckpt_path and Path(trainer.ckpt_path).name == _FILE and trainer.is_global_zero:
                warnings.warn(
                    f"{trainer.ckpt_path} is from other ranks: this epoch's batches start again. "
                    "For an exact resume, keep the number of ranks."
                )
            return
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        # While these count as restarting, they skip a validation and a step of ReduceLROnPlateau.
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            if hasattr(loop, "on_iteration_done"):
                loop.on_iteration_done()
            else:  # Lightning 2.4
                loop._restarting = False
        _start_weight_averaging(trainer)
        if self.loop.resumption is not None and not self.loop.resumption.has_new_settings:
            trainer.should_stop = saved.get("should_stop", False)  # it waits for min_epochs
        trainer.callback_metrics.update(saved["metrics"])
        trainer.accumulate_grad_batches = saved["accumulation"] or trainer.accumulate_grad_batches
        # Only now, after the app's on_train_start, where projects reset their metrics.
        self._module_state.apply(saved)
        _lightning_logs.apply_csv(trainer, saved.get("csv", {}))
        self._sums = saved.get("sums", {})
        self._feed.apply(saved["feed"])

    def _load_own(self) -> dict[str, Any] | None:
        if (path := self._own_file()) is None:
            return None
        with path.open("rb") as file:
            return dict(serialisation.load(file, [self._trainer.strategy.root_device]))

    def _own_file(self) -> Path | None:
        """This rank's part of the checkpoint that `fit` was given, if these ranks saved it through us."""
        folder = Path(self._trainer.ckpt_path or "").parent
        collective = self.manager.collective
        is_ours = (
            _callback.is_sealed(self._trainer.ckpt_path)
            and integrity.read_manifest(folder).world_size == collective.world_size
        )
        return folder / rank_file(collective.rank) if is_ours else None

    def write(self, draft: Path) -> None:
        trainer = self._trainer
        with _writing_at_once(trainer.strategy):
            trainer.save_checkpoint(draft / _FILE, weights_only=False)
        # A schedule sets the accumulation as an epoch starts, which a resumed epoch does not.
        accumulation = trainer.accumulate_grad_batches
        own = {
            "metrics": dict(trainer.callback_metrics),
            "accumulation": None if accumulation == self._accumulation else accumulation,
            "should_stop": trainer.should_stop,
            **self._module_state.capture(),
            "csv": _lightning_logs.capture_csv(trainer),
            "sums": self._sums | _lightning_logs.capture_sums(trainer),
            "feed": self._feed.capture(),
        }
        torch.save(own, draft / rank_file(self.manager.collective.rank))


def _start_weight_averaging(trainer: Any) -> None:
    """StochasticWeightAveraging sets itself up as an epoch starts, which a resumed epoch does not."""
    for callback in trainer.callbacks:
        if any(kind.__name__ == "StochasticWeightAveraging" for kind in type(callback).__mro__):
            groups = trainer.optimizers[0].param_groups
            rates = [group["lr"] for group in groups]
            callback.on_train_epoch_start(trainer, trainer.lightning_module)
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate


@contextlib.contextmanager
def _writing_at_once(strategy: Any) -> Iterator[None]:
    """Bypass AsyncCheckpointIO, which would return before there is a file to commit."""
    plugin = strategy.checkpoint_io
    if type(plugin).__name__ == "AsyncCheckpointIO":
        strategy.checkpoint_io = plugin.checkpoint_io
    try:
        yield
    finally:
        strategy.checkpoint_io = plugin
