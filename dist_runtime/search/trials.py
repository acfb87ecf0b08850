"""A search's trials as the record has them, and the best so far."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from dist_runtime.record import metrics
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Plan
from dist_runtime.record.search import Point, Search
from dist_runtime.record.status import RunStatus, State
from dist_runtime.system import files

RESULTS_NAME = "optimization_results.yaml"


@dataclass(frozen=True)
class Trial:
    """A trial that has been drawn."""

    index: int
    point: Point
    state: State
    value: float | None  # if it has completed
    stopped_at: int | None  # the step, if it was stopped early


class Trials:
    """Reads a search's trials. One that has completed is read again only after `resume --set`."""

    def __init__(self, record: SweepRecord, search: Search) -> None:
        self.record, self.search = record, search
        self._known: dict[int, Trial] = {}
        self._changed_in: dict[int, int] = {}  # by trial, the plan of its last change
        self._plans_read = {0}  # the first changes no run

    def read(self) -> list[Trial]:
        with contextlib.suppress(OSError, files.DamagedRecord):
            self._note_changes()
        for index in self.record.numbers("runs"):
            if index not in self._known or self._known[index].state != "completed":
                with contextlib.suppress(OSError, files.DamagedRecord):  # `status` tells of it
                    self._read(index)
        return [trial for _, trial in sorted(self._known.items())]

    def write_results(self) -> None:
        """Bring `optimization_results.yaml` up to date. It looks again afterwards, as others write it too."""
        path = self.record.sweep_dir / RESULTS_NAME
        while (text := _as_results(self.best())) != _read_if_present(path):
            if text:
                files.write_bytes(path, text)
            else:
                path.unlink(missing_ok=True)

    def best(self) -> Trial | None:
        values = {trial.index: trial.value for trial in self.read()}
        return None if (index := best_of(self.search, values)) is None else self._known[index]

    def _note_changes(self) -> None:
        for number in sorted(set(self.record.numbers("plans")) - self._plans_read):
            groups = files.read(self.record.plan_file(number), Plan).groups
            for run in (run for group in groups for run in group.runs if run.changes):
                self._changed_in[run.index] = run.changed_in
                self._known.pop(run.index, None)
            self._plans_read.add(number)

    def _read(self, index: int) -> None:
        record, known = self.record.run(index), self._known.get(index)
        if (point := known.point if known else files.read_if_present(record.point_file, Point)) is None:
            return
        status = record.read_status()
        if status and status.plan < self._changed_in.get(index, 0):
            status = None
        if status is None or status.state != "completed":
            self._known[index] = Trial(index, point, status.state if status else "pending", None, None)
            return
        latest = metrics.read_latest(record.metrics_file) if self.search.metric else {}
        value = value_of(self.search, status, latest)
        self._known[index] = Trial(index, point, "completed", value, status.stopped_early_at)


def _as_results(best: Trial | None) -> bytes:
    if best is None:
        return b""
    results = {"best_params": best.point.values, "best_value": best.value, "best_trial": best.index}
    return yaml.safe_dump({"name": "dist_search", **results}, sort_keys=False).encode()


def _read_if_present(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        return files.read_bytes(path)
    return b""


def value_of(search: Search, status: RunStatus, latest: metrics.Values) -> float | None:
    """What a trial that has completed is judged by."""
    with contextlib.suppress(TypeError, ValueError, KeyError, OverflowError):
        return float(
            status.result if search.metric is None or status.stopped_early else latest[search.metric]
        )
    return None


def best_of(search: Search, values: Mapping[int, float | None]) -> int | None:
    """The first of the trials with the best value. NaN is never the best."""
    numbers: Iterable[tuple[float, int]] = (
        (badness(search, value), index)
        for index, value in values.items()
        if value is not None and not math.isnan(value)
    )
    return min(numbers, default=(0, None))[1]


def badness(search: Search, value: float) -> float:
    """A sort key by which the better value comes first, and NaN last."""
    if math.isnan(value):
        return math.inf
    return value if search.direction == "minimize" else -value
