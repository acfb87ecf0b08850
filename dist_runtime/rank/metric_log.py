"""`log_metrics()`: the training loop only queues its numbers, and a thread writes them."""

import atexit
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any

from dist_runtime.protocol import placement, progress
from dist_runtime.rank import hydra_run, link, warnings
from dist_runtime.rank.checkpoint import trainings
from dist_runtime.rank.metric_writer import MetricWriter, OnItsWay

MAX_NAMES = 1_000
MAX_NAME_LENGTH = 200

_PLAIN = frozenset({float, int})


def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """Record numbers for `dist-sweep` and `load_results()`. Only rank 0's count.

    It waits for neither a file nor a GPU.

    Args:
        metrics: Numbers or 0-d tensors, by name.
        step: By default the steps that a `Checkpointer` or `should_stop` has counted, or else the
            call's number.
    """
    global _log
    if _log is None or _log.run.identity is not hydra_run.identity():
        _close()
        _log = _RunLog()
    _log.add(metrics, step)


def is_name(name: object) -> bool:
    """Whether a metric can have this name."""
    return isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH


def flush(*, in_full: bool = True) -> None:
    """Return once all that has been logged is on the disk, or the disk has refused it.

    Without `in_full` it is only written, which is enough to outlast this process.
    """
    if _log is not None and _log.writer is not None:
        _log.writer.flush(in_full)


class _RunLog:
    """One run's calls. On any rank but 0 it drops them."""

    def __init__(self) -> None:
        self.run = trainings.current()
        self.writer = MetricWriter(hydra_run.output_dir(), self.run) if _rank() == 0 else None
        self._names: set[str] = set()
        self._calls = 0

    def add(self, metrics: Mapping[str, Any], step: int | None) -> None:
        if self.writer is None:
            return
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise TypeError(
                f'log_metrics takes a dict, like {{"loss": loss}}, and no {type(metrics).__name__}.'
            )
        values = dict(metrics)
        if not self._names.issuperset(values):
            values = {name: value for name, value in values.items() if self._admits(name)}
        is_plain = _PLAIN.issuperset(map(type, values.values()))
        if not is_plain:
            values = {name: _as_number(name, value) for name, value in values.items()}
        # A fork's steps are not in the total before its own first.
        at = (self.run.total or progress.own.step or 0) if self.run.members else progress.own.step
        is_counted = step is None and at is None
        if step is None:
            step = self._calls if at is None else at
        elif type(step) is not int:
            step = _as_step(step)
        self._calls += 1
        self.writer.pending.append((step, values, at, is_counted, is_plain))

    def _admits(self, name: str) -> bool:
        if not is_name(name):
            raise TypeError(
                f"{repr(name)[:100]} cannot name a metric. Use a line of at most {MAX_NAME_LENGTH} "
                "characters."
            )
        if len(self._names) < MAX_NAMES:
            self._names.add(name)
        elif name not in self._names:
            warnings.warn(
                f"log_metrics has had {MAX_NAMES:,} names, and drops any further ones. Give the step as its "
                "second argument, and not in a name."
            )
        return name in self._names


def _as_number(name: str, value: Any) -> int | float | OnItsWay:
    if hasattr(value, "device_mesh"):
        if not all(how.is_replicate() for how in value.placements) and value.device_mesh.size() > 1:
            raise TypeError(
                f"Rank 0 has only a part of the metric {name!r}. Call its full_tensor() on all ranks."
            )
        value = value.to_local()
    if getattr(value, "is_cuda", False) and value.numel() == 1 and not value.is_complex():
        return OnItsWay(value)
    if hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", ())):
        value = value.item()
    if not isinstance(value, numbers.Real):
        kind = (
            f"{type(value).__name__} of shape {tuple(value.shape)}"
            if hasattr(value, "shape")
            else type(value).__name__
        )
        raise TypeError(f"The metric {name!r} is a {kind}. log_metrics takes only numbers and 0-d tensors.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _as_step(step: Any) -> int:
    try:
        if step == int(step):
            return int(step)
    except (TypeError, ValueError, OverflowError):
        pass
    raise TypeError(f"The step of log_metrics must be a whole number, not {step!r}.")


def _rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if supervisor := link.current():
        return supervisor.assignment.rank
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    return placement.detect(os.environ).rank


_log: _RunLog | None = None


@atexit.register
def _close() -> None:
    if _log is not None and _log.writer is not None:
        _log.writer.close()
    _forget()


def _forget() -> None:
    global _log
    _log = None


os.register_at_fork(after_in_child=_forget)
