"""`ResumeCallback` for Transformers' `Trainer`.

The Trainer's own saves are written in place, and rotate the older ones away before every rank is done. Ours
are the same files in a folder of their own, so `save_steps` and the choice of the best model are untouched.
They come as a step begins, when the last one's evaluation is over and the Trainer has chosen to go on.
"""

import contextlib
import functools
import inspect
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from dist_runtime.compat import guards, internals
from dist_runtime.errors import StartupError
from dist_runtime.integrations import _callback
from dist_runtime.protocol import placement, progress
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import integrity, randomness, serialisation, tracing
from dist_runtime.rank.checkpoint.saving import rank_file

try:
    import transformers
    from transformers import TrainerCallback
    from transformers.trainer_callback import ExportableState
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ResumeCallback needs Transformers ({error}): pip install 'transformers[torch]'", name=error.name
    ) from error

__all__ = ["ResumeCallback"]


class ResumeCallback(_callback.BaseCallback, TrainerCallback):
    """Saves as the Trainer trains and when the run must stop. Pass `latest()` to `train`.

    The arguments are those of `Checkpointer`. A step is one of `state.global_step`.
    """

    _frameworks = (transformers,)
    _resumption: _callback.Resumption | None = None

    def latest(self) -> str | None:
        """The newest whole checkpoint. In a run that has yet to save, that of `start_from`, or None."""
        _install_patches()  # a callback that is added to a finished Trainer gets no on_init_end
        checkpoint = self._latest()
        return (
            str(checkpoint / f"checkpoint-{integrity.read_manifest(checkpoint).step}") if checkpoint else None
        )

    def on_init_end(self, args: Any, *_: object, **__: object) -> None:
        _install_patches()
        args.restore_callback_states_from_checkpoint = True  # or early stopping would count from 0 again

    def on_train_begin(self, args: Any, state: Any, *_: object, **__: object) -> None:
        guards.check(internals.SAVE_CHECKPOINT)
        if args.world_size != (ranks := placement.detect(os.environ).world_size):
            raise StartupError(
                f"The Trainer sees {args.world_size} of this run's {ranks} ranks, so each would train a copy "
                "of its own. On CPUs, pass use_cpu=True to TrainingArguments; under srun, call "
                "dist_runtime.init() before you make them."
            )
        if state.global_step:
            args.eval_on_start = False  # it would count for early stopping and the best model
        trainer = _calling_trainer(args)
        _warn_of_what_does_not_resume(trainer)
        self._train = _Train(trainer)
        self._loop = _callback.FrameworkLoop(self, self._train, args.device)
        self._loop.resumption, self._resumption = self._resumption or _resume(self, trainer, None), None

    def on_step_begin(self, args: object, state: Any, *_: object, **__: object) -> None:
        self._loop.boundary(state.global_step)
        self._loop.manager.expect(state.max_steps)

    def on_epoch_begin(self, args: object, state: Any, *_: object, **__: object) -> None:
        resumption = self._loop.resumption
        self._train.begin_epoch(resumption.checkpoint if resumption else None)
        # The Trainer restores the random state before an epoch's first batch is read, and after any other.
        self.on_step_begin(args, state)

    def on_log(
        self, args: object, state: Any, *_: object, logs: dict[str, Any] | None = None, **__: object
    ) -> None:
        _callback.pass_on(logs or {}, state.global_step)

    def on_prediction_step(self, *_: object, **__: object) -> None:
        progress.own.keep_alive()

    on_substep_end = on_prediction_step

    def on_train_end(self, args: object, state: Any, *_: object, **__: object) -> None:
        self._loop.manager.finish(state.global_step)


class _Train:
    """One call of `train`."""

    how_to_resume = "Pass resume_from_checkpoint=callback.latest() to train()"

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._at_epoch_start: randomness.State | None = None

    @property
    def model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._trainer.model
        return model

    def observe(self) -> tracing.Observation:
        trainer = self._trainer
        state = {
            "model": dict([*self.model.named_parameters(), *self.model.named_buffers()]),
            "optimizer": trainer.optimizer.state_dict(),
            "scheduler": trainer.lr_scheduler.state_dict(),
        }
        return tracing.Observation(state, math.ceil(trainer.state.epoch) - 1)

    def begin_epoch(self, resumed_from: Path | None) -> None:
        """Note the random state, or in a resumed epoch put it back. `group_by_length` shuffles by it."""
        args = self._trainer.args
        path = resumed_from / rank_file(args.process_index) if resumed_from else None
        if self._at_epoch_start is None and path is not None and path.exists():  # not if from fewer ranks
            with path.open("rb") as file:
                randomness.apply(serialisation.load(file, [args.device])["at_epoch_start"])
        self._at_epoch_start = randomness.capture()

    def write(self, draft: Path) -> None:
        trainer = self._trainer
        # With a save strategy, the Trainer would take this folder for the home of its best model.
        for_us = {"save_strategy": "no", "save_only_model": False, "push_to_hub": False}
        with _changed(trainer.args, output_dir=str(draft), **for_us):
            trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        torch.save({"at_epoch_start": self._at_epoch_start}, draft / rank_file(trainer.args.process_index))


def _warn_of_what_does_not_resume(trainer: Any) -> None:
    args = trainer.args
    if args.dataloader_persistent_workers and args.dataloader_num_workers:
        warnings.warn(
            "With dataloader_persistent_workers, an interrupted run draws other random numbers than an "
            "unbroken one. Turn it off for an exact resume."
        )
    for callback in trainer.callback_handler.callbacks:
        if not isinstance(callback, ExportableState):
            continue
        name = type(callback).__name__
        if not args.restore_callback_states_from_checkpoint:
            warnings.warn(
                f"{name} will start afresh after an interruption. Pass ResumeCallback in the Trainer's "
                "callbacks, and not to add_callback()."
            )
        try:
            inspect.signature(type(callback)).bind(**callback.state().get("args", {}))
        except TypeError as error:
            warnings.warn(
                f"This run cannot resume, since the Trainer makes {name} anew from its state()['args']: "
                f"{error}. Have its state() return the arguments of its __init__."
            )


@functools.cache
def _install_patches() -> None:
    guards.wrap_on_import(internals.SKIP_BATCHES, _skip_in_the_same_epoch)
    guards.wrap_on_import(internals.LOAD_OPTIMIZER, _load_noting_settings)


def _skip_in_the_same_epoch(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    """Give the loader of a resumed epoch that epoch's number.

    Transformers 4 resumes in a new loader that counts as epoch 0, and so shuffles as for that.
    """
    skipping, whole = original(*args, **kwargs), args[0] if args else kwargs["dataloader"]
    if hasattr(whole, "iteration") and hasattr(skipping, "set_epoch"):
        skipping.set_epoch(whole.iteration)
    return skipping


def _load_noting_settings(original: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> None:
    """Step in between building the optimizer and restoring it, where the Trainer calls no callback."""
    path = args[0] if args else kwargs["checkpoint"]
    ours = next(
        (each for each in trainer.callback_handler.callbacks if isinstance(each, ResumeCallback)), None
    )
    if ours is not None:
        ours._resumption = _resume(ours, trainer, path)
    original(*args, **kwargs)
    if ours is not None and ours._resumption is not None:
        ours._resumption.finish()


def _resume(callback: ResumeCallback, trainer: Any, path: str | None) -> _callback.Resumption:
    optimizers = [each for each in [trainer.optimizer] if hasattr(each, "param_groups")]
    return _callback.Resumption(callback, path, optimizers, [trainer.lr_scheduler])


def _calling_trainer(args: object) -> Any:
    """Find the Trainer on the stack, since callbacks are handed everything but that."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if hasattr(caller, "_save_checkpoint") and getattr(caller, "args", None) is args:
            return caller
        frame = frame.f_back
    raise TypeError("ResumeCallback works in the callbacks of a transformers.Trainer, and nowhere else.")


@contextlib.contextmanager
def _changed(owner: object, **values: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
