"""What Lightning has logged so far, which it would lose or erase on resuming."""

import csv
import io
from pathlib import Path
from typing import Any


def capture_csv(trainer: Any) -> dict[str, bytes]:
    """The file of each CSVLogger, by its path."""
    found = {}
    for logger in _csv_loggers(trainer):
        logger.experiment.save()
        if (path := Path(logger.experiment.metrics_file_path)).is_file():
            found[str(path)] = path.read_bytes()
    return found


def apply_csv(trainer: Any, saved: dict[str, bytes]) -> None:
    """Put the files back as they were saved. A CSVLogger with a fixed version has just deleted its own."""
    for logger in _csv_loggers(trainer):
        writer = logger.experiment
        if data := saved.get(str(Path(writer.metrics_file_path))):
            Path(writer.metrics_file_path).write_bytes(data)
            writer.metrics_keys = next(csv.reader(io.TextIOWrapper(io.BytesIO(data), newline="")))
            writer.metrics.clear()  # logged as this attempt started, which the unbroken run did only once


def capture_sums(trainer: Any) -> dict[str, dict[str, Any]]:
    """The epoch's running sums of `self.log(..., on_epoch=True)` in training."""
    return {
        key: {name: getattr(result, name) for name in result._defaults}
        for key, result in _results(trainer).items()
        if result.is_tensor and result.meta.on_epoch and not result.has_reset
    }


def add_sums(trainer: Any, saved: dict[str, dict[str, Any]]) -> None:
    """Add saved sums to the values that have been logged again since, and take them out of `saved`.

    Lightning makes a value's accumulator when it is first logged, so there is none to restore into before.
    """
    for key in saved.keys() & _results(trainer).keys():
        result = _results(trainer)[key]
        for name, earlier in saved.pop(key).items():
            now = getattr(result, name)
            if name == "value" and (result.meta.is_max_reduction or result.meta.is_min_reduction):
                setattr(result, name, result.meta.reduce_fx(earlier.to(now.device), now))
            else:
                setattr(result, name, earlier.to(now.device) + now)


def _results(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop._results


def _csv_loggers(trainer: Any) -> list[Any]:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return [each for each in loggers if any(kind.__name__ == "CSVLogger" for kind in type(each).__mro__)]
