"""The lines and dots of the report's charts."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.record import metrics
from dist_runtime.record.search import Dimension, Search
from dist_runtime.search.trials import badness
from dist_runtime.sweep import overrides
from dist_runtime.sweep.status import best
from dist_runtime.sweep.status.run_state import RunState

NO_RUN = -1  # stands for a run's number, with a line that is of none
WIDTH, HEIGHT = 1000, 500  # of a chart's own coordinates

_POINTS_PER_CHART = 40_000
_MOST_NAMES = 8
_MOST_POINTS, _FEWEST_POINTS = 250, 20  # of a line

Point = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    """A range of values, laid out from 0 to 1."""

    low: float
    high: float
    is_log: bool = False
    names: Sequence[str] = ()  # of the values 0, 1 and so on, if they are choices

    @classmethod
    def around(cls, values: Sequence[float], *, may_be_log: bool = True) -> "Axis":
        """Logarithmic if the values are positive and span several powers of ten."""
        low, high = min(values, default=0), max(values, default=1)
        if may_be_log and low > 0 and high > 50 * low:
            return cls(low, high, is_log=True)
        margin = (abs(low) / 2 or 1) if math.isclose(low, high) else 0
        return cls(low - margin, high + margin)

    def share(self, value: float) -> float:
        """Where a value lies. One far outside is put just outside."""
        if self.is_log:
            share = (
                (math.log(value) - math.log(self.low)) / (math.log(self.high) - math.log(self.low))
                if value > 0
                else -1
            )
        else:
            share = (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2)
        return min(2, max(-1, share))

    def ticks(self) -> list[str]:
        """Labels for the lower end, the middle and the upper end, or for each choice."""
        if self.names:
            return (
                [name[:12] for name in self.names]
                if len(self.names) <= _MOST_NAMES
                else [self.names[0][:12], self.names[-1][:12]]
            )
        middle = math.sqrt(self.low) * math.sqrt(self.high) if self.is_log else self.low / 2 + self.high / 2
        return [
            f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.3g}"
            for value in (self.low, middle, self.high)
        ]


@dataclass(frozen=True)
class Chart:
    """Lines or dots on two axes."""

    title: str
    x: Axis
    y: Axis
    points: Mapping[int, Sequence[Point]]  # by run
    x_name: str = "step"

    def path(self, index: int) -> str:
        """A run's line in SVG's notation. A lone point is a line of no length, with round ends."""
        places = [
            f"{WIDTH * self.x.share(x):.0f} {HEIGHT * (1 - self.y.share(y)):.0f}"
            for x, y in self.points[index]
        ]
        return f"M{places[0]}L{' '.join(places[1:] or places)}"


def read_charts(output_dirs: Mapping[int, Path], names: Sequence[str]) -> list[Chart]:
    """A chart for each of these metrics. It holds only one run's whole history at a time."""
    most = min(_MOST_POINTS, max(_FEWEST_POINTS, _POINTS_PER_CHART // max(1, len(output_dirs))))
    lines: dict[str, dict[int, list[Point]]] = defaultdict(dict)
    for index, output_dir in output_dirs.items() if names else ():
        history = metrics.read_history(metrics.history_file(output_dir))
        for name in names:
            points = [(step, values[name]) for step, values in history.items() if name in values]
            if finite := [point for point in points if math.isfinite(point[1])]:
                lines[name][index] = _averaged(finite, most)
    return [_chart(name, lines[name]) for name in names if name in lines]


def search_charts(search: Search, views: Sequence[RunState], began: float) -> list[Chart]:
    """The best value over time, and the value against each parameter."""
    values = {
        index: value
        for index, value in best.values(search, views).items()
        if value is not None and math.isfinite(value)
    }
    trials = sorted(
        (view for view in views if view.index in values), key=lambda view: view.attempts[-1].ended or 0
    )
    if not trials:
        return []
    name, top = search.metric or "result", min(values.values(), key=lambda each: badness(search, each))
    axis = Axis.around([top, *_without_blow_ups([(0, each)] for each in values.values())])
    ends = {
        view.index: [(((view.attempts[-1].ended or began) - began) / 60, values[view.index])]
        for view in trials
    }
    record: list[Point] = []
    for ((minutes, value),) in ends.values():
        so_far = record[-1][1] if record else value
        record += [(minutes, so_far), (minutes, min(so_far, value, key=lambda each: badness(search, each)))]
    over_time = Axis.around([0, record[-1][0]], may_be_log=False)
    charts = [Chart(f"Best {name}", over_time, axis, {NO_RUN: record, **ends}, "minutes")]
    for key, dimension in zip(search.names, search.space, strict=True):
        places = {
            view.index: _place(dimension, overrides.as_values(view.run.overrides).get(key)) for view in trials
        }
        dots = {index: [(place, values[index])] for index, place in places.items() if place is not None}
        charts.append(Chart(name, _axis_of(dimension), axis, dots, key))
    return charts


def _place(dimension: Dimension, value: object) -> float | None:
    if dimension.kind == "choice":
        return next((place for place, (_, each) in enumerate(dimension.choices) if each == value), None)
    return value if isinstance(value, int | float) else None


def _axis_of(dimension: Dimension) -> Axis:
    if dimension.kind == "choice":
        return Axis(0, max(1, dimension.high), names=[text for text, _ in dimension.choices])
    ends = [dimension.start + each * dimension.step for each in (dimension.low, dimension.high)]
    return Axis(ends[0], ends[1], is_log=True) if dimension.is_log else Axis.around(ends, may_be_log=False)


def _averaged(points: Sequence[Point], most: int) -> list[Point]:
    """At most so many points, each the mean of some neighbours."""
    size = math.ceil(len(points) / most)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(part[-1][0], sum(value / len(part) for _, value in part)) for part in parts]


def _chart(name: str, lines: Mapping[int, Sequence[Point]]) -> Chart:
    steps = [line[end][0] for line in lines.values() for end in (0, -1)]
    return Chart(
        name, Axis.around(steps, may_be_log=False), Axis.around(_without_blow_ups(lines.values())), lines
    )


def _without_blow_ups(lines: Iterable[Sequence[Point]]) -> list[float]:
    """The values that the axis must hold. A run that diverges must not flatten the rest."""
    values = [[value for _, value in line] for line in lines]
    usual = statistics.median_low(max(map(abs, line)) for line in values)
    starts = statistics.median_low(abs(line[0]) for line in values)
    limit = 100 * min(usual, 1000 * starts or math.inf) or math.inf
    # An accuracy may well rise a hundredfold from chance.
    return [value for line in values for value in line if abs(value) <= max(limit, 1)]
