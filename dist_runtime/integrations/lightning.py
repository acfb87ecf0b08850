"""`ResumeCallback` for the Trainer of `lightning` and of `pytorch_lightning`.

Lightning's hooks all lie inside a batch, and a checkpoint from one resumes with a batch, a validation or a
scheduler step too many or too few. So we save between two turns of its epoch loop, where all counters
agree, and a resumed run takes that turn as if nothing had happened.
"""

import contextlib
import importlib
import importlib.util
import logging
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dist_runtime.integrations import _keeper
from dist_runtime.integrations._lightning_data import Feed
from dist_runtime.rank import lightning_layout, pulse
from dist_runtime.rank.checkpoint import shelf as shelves
from dist_runtime.rank.checkpoint.saving import rank_file
from dist_runtime.system import processes

__all__ = ["ResumeCallback"]

log = logging.getLogger(__name__)

_FILE = "lightning.ckpt"

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    # Each of the two packages accepts only its own class.
    _packages = [name for name in ("lightning", "pytorch_lightning") if importlib.util.find_spec(name)]
    if not _packages:
        raise ModuleNotFoundError("ResumeCallback needs Lightning: pip install lightning", name="lightning")
    _Callback = type("_Callback", tuple(importlib.import_module(name).Callback for name in _packages), {})


class ResumeCallback(_Callback):
    """Saves as `fit` trains and when the run must stop. Pass `latest()` to `fit` as `ckpt_path`.

    The arguments are those of `Checkpointer`. A step is one of `trainer.global_step`.
    """

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_s: float | None = None,
        keep: int = 2,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = _keeper.Options.checked(every_steps, every_s, keep, directory)
        self._fit: _Fit | None = None

    def latest(self) -> str | None:
        """The newest whole checkpoint, or None in a run that has yet to save."""
        checkpoint = _keeper.latest(self._options.shelf)
        return str(checkpoint / _FILE) if checkpoint else None

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        self._end_fit()  # Lightning calls no teardown after an exception
        if stage == "fit":
            lightning_layout.check_world(trainer.strategy)
            keeper = _keeper.Keeper(self._options, "Pass ckpt_path=callback.latest() to fit()")
            self._fit = _Fit(trainer, keeper, is_in_use=lambda: self in trainer.callbacks)

    def on_train_end(self, trainer: Any, pl_module: object) -> None:
        pulse.own.beat(trainer.global_step)

    def teardown(self, trainer: object, pl_module: object, stage: str) -> None:
        self._end_fit()

    def on_exception(self, trainer: object, pl_module: object, exception: BaseException) -> None:
        self._end_fit()

    def _still_alive(self, *_: object, **__: object) -> None:
        pulse.own.keep_alive()

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _still_alive

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_fit": None}

    def _end_fit(self) -> None:
        if self._fit is not None:
            self._fit.patches.close()
        self._fit = None


class _Fit:
    """One call of `fit`, with our steps put into that Trainer's loops."""

    def __init__(self, trainer: Any, keeper: _keeper.Keeper, is_in_use: Callable[[], bool]) -> None:
        self._trainer, self._keeper, self._feed = trainer, keeper, Feed(trainer)
        self._has_begun = False
        self.patches = contextlib.ExitStack()
        loop = trainer.fit_loop
        for owner, name, around in (
            (trainer._signal_connector, "register_signal_handlers", _keeping_sigterm),
            (loop, "_load_combined_loader_states", self._before_first_iter),
            (loop.epoch_loop, "on_run_start", self._feed.around_epoch_start),
            (loop.epoch_loop, "advance", self._before_batch),
        ):
            self._patch(owner, name, around, is_in_use)

    def _patch(self, owner: object, name: str, around: Any, is_in_use: Callable[[], bool]) -> None:
        original = getattr(owner, name)
        # The Tuner takes all callbacks out while it tries learning rates and batch sizes in these loops.
        setattr(owner, name, lambda *args: around(original, *args) if is_in_use() else original(*args))
        self.patches.callback(delattr, owner, name)

    def _before_first_iter(self, load_rank_0s_states: Callable[[], None]) -> None:
        if self._own_file() is None:
            load_rank_0s_states()
        self._feed.note_new_loaders()

    def _before_batch(self, advance: Callable[[object], None], fetcher: object) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._take_up()
        self._keeper.boundary(self._trainer.global_step, self._write)
        advance(fetcher)

    def _take_up(self) -> None:
        trainer, path = self._trainer, self._own_file()
        if path is None:
            if trainer.ckpt_path and Path(trainer.ckpt_path).name == _FILE and trainer.is_global_zero:
                log.warning("%s is from other ranks: this epoch's batches start again.", trainer.ckpt_path)
            return
        saved = torch.load(path, map_location="cpu", weights_only=False)
        fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        # While these count as restarting, they skip a validation and a step of ReduceLROnPlateau.
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            loop.on_iteration_done()
        trainer.callback_metrics.update(saved["metrics"])
        self._feed.apply(saved["feed"])

    def _own_file(self) -> Path | None:
        """This rank's part of the checkpoint that `fit` was given, if these ranks saved it through us."""
        folder = Path(self._trainer.ckpt_path or "").parent
        peers = self._keeper.peers
        is_ours = (
            shelves.is_checkpoint(folder) and shelves.read_manifest(folder).world_size == peers.world_size
        )
        return folder / rank_file(peers.rank) if is_ours else None

    def _write(self, draft: Path) -> None:
        trainer = self._trainer
        with _writing_at_once(trainer.strategy):
            trainer.save_checkpoint(draft / _FILE, weights_only=False)
        own = {"metrics": dict(trainer.callback_metrics), "feed": self._feed.capture()}
        torch.save(own, draft / rank_file(self._keeper.peers.rank))


def _keeping_sigterm(register_handlers: Callable[[], None]) -> None:
    """Lightning's own handler runs a collective at any instant, and then exits as if it had finished."""
    ours = signal.getsignal(signal.SIGTERM)
    with processes.signal_mask(signal.SIG_BLOCK, {signal.SIGTERM}):
        register_handlers()
        if signal.getsignal(signal.SIGTERM) is not ours:
            signal.signal(signal.SIGTERM, ours)


@contextlib.contextmanager
def _writing_at_once(strategy: Any) -> Iterator[None]:
    """AsyncCheckpointIO would return before there is a file to commit."""
    plugin = strategy.checkpoint_io
    if type(plugin).__name__ == "AsyncCheckpointIO":
        strategy.checkpoint_io = plugin.checkpoint_io
    try:
        yield
    finally:
        strategy.checkpoint_io = plugin
