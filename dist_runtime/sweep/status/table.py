"""The table of runs, with as many columns as the terminal has room for."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.table import Table
from rich.text import Text

from dist_runtime.sweep import overrides
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState

_FIRST_SHOWN = ("failed", "running", "cancelled", "completed", "pending")
_MOST_METRICS = 8
_WIDEST_METRIC = 14
_GAP = 2
# What the two columns of free text keep when others want room.
_FOR_OVERRIDES, _FOR_THE_RESULT = 26, 14


@dataclass(frozen=True, eq=False)
class _Column:
    name: str
    cells: list[Text]
    is_number: bool = False

    @property
    def width(self) -> int:
        return max([Text(self.name).cell_len, *(cell.cell_len for cell in self.cells)])


def make_table(views: Sequence[RunState], most_rows: int, width: int, footer: str = "") -> Table:
    """The table of runs. Past `most_rows`, the diverged, the failed and the running come first."""
    shown = views
    if len(views) > most_rows:
        shown = sorted(sorted(views, key=_urgency)[:most_rows], key=lambda view: view.index)
    hidden = f" ({len(views) - len(shown)} not shown)" if len(shown) < len(views) else ""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    lines = [display.counts(views) + hidden, *filter(None, [footer])]
    grid.caption, grid.caption_justify = Text("\n".join(lines), "bold"), "left"
    grid.min_width = min(width, max(map(len, lines)))
    widths = _fit(*_columns(views, shown), width)
    for column, its_width in widths.items():
        justify = "right" if column.is_number else "left"
        grid.add_column(_line(column.name), justify=justify, no_wrap=True, width=its_width)  # type: ignore[arg-type]
    for cells in zip(*(column.cells for column in widths), strict=True):
        grid.add_row(*cells)
    return grid


def _urgency(view: RunState) -> int:
    return -1 if view.is_live and view.not_finite else _FIRST_SHOWN.index(view.state)


def _columns(views: Sequence[RunState], shown: Sequence[RunState]) -> tuple[list[_Column], list[_Column]]:
    """All columns in their order, and those that may be left out, the least useful first."""
    varying = overrides.varying_keys([overrides.as_texts(view.run.overrides) for view in views])
    nodes = _Column("nodes", [_line(_nodes(view)) for view in shown])
    attempt = _Column(
        "attempt", [_number(len(view.attempts) - 1 if view.attempts else None) for view in shown], True
    )
    left = _Column("left", [Text(display.duration(view.seconds_left)) for view in shown], True)
    metrics = [
        _Column(_shortened(name), [_metric(view.metrics.get(name)) for view in shown], True)
        for name in telling_metrics(shown)[:_MOST_METRICS]
    ]
    columns = [
        _Column("run", [_number(view.index) for view in shown], True),
        _Column("overrides", [_line(_overrides(view, varying)) for view in shown]),
        _Column("state", [Text(view.state, display.STYLES[view.state]) for view in shown]),
        nodes,
        attempt,
        _Column("step", [_number(view.step) for view in shown], True),
        left,
        *metrics,
        _Column("result", [_outcome(view) for view in shown]),
    ]
    filled = [column for column in columns if any(column.cells) or column is columns[-1]]
    return filled, [*metrics[:1:-1], nodes, attempt, *metrics[1:2], left, *metrics[:1]]


def _fit(columns: list[_Column], optional: list[_Column], width: int) -> dict[_Column, int]:
    """The columns that have room, with their widths."""
    least = {"overrides": _FOR_OVERRIDES, "result": _FOR_THE_RESULT}
    texts = [column for column in columns if column.name in least and not column.is_number]
    widths = {
        column: min(column.width, least[column.name]) if column in texts else column.width
        for column in columns
    }

    def spare() -> int:
        return width - sum(widths.values()) - _GAP * (len(widths) - 1)

    for column in optional:
        if spare() < 0:
            widths.pop(column, None)
    for column in texts:
        widths[column] = max(len(column.name), min(column.width, widths[column] + spare()))
    return widths


def telling_metrics(views: Sequence[RunState]) -> list[str]:
    """The runs' metrics: losses first, then those of validation, then the rest."""
    names = Counter(name for view in views for name in view.metrics)
    return sorted(
        names, key=lambda name: ("loss" not in name.lower(), "val" not in name.lower(), -names[name])
    )


def _overrides(view: RunState, varying: list[str]) -> str:
    texts = overrides.as_texts(view.run.overrides)
    return " ".join(f"{key}={rounded(texts[key])}".rstrip("=") for key in varying if key in texts)


def rounded(text: str) -> str:
    """A value as it was written, unless it is one of the long numbers that a sampler draws."""
    try:
        return f"{float(text):.3g}" if "." in text and len(text) > 12 else text
    except ValueError:
        return text


def _nodes(view: RunState) -> str:
    hosts = view.last.hosts if view.last and view.state != "pending" else []
    return ",".join(hosts) if len(hosts) < 3 else f"{hosts[0]} +{len(hosts) - 1}"


def _outcome(view: RunState) -> Text:
    if view.state == "completed":
        text = _line(display.result_text(view) + " (stopped early)" * view.stopped_early)
    elif view.state == "running":
        text = _line(view.last.warning if view.last else "", "dim")
    else:
        text = _line(view.reason if view.is_live else display.explain(view, in_full=False), "dim")
    if not view.not_finite:
        return text
    mark = _line(f"! {view.metrics[view.not_finite[0]]} in {view.not_finite[0]}", "bold red")
    return Text("; ", no_wrap=True, overflow="ellipsis").join(filter(None, [mark, text]))


def _metric(value: float | None) -> Text:
    if value is None or math.isfinite(value):
        return Text("" if value is None else display.number(value))
    return Text(str(value), "bold red")


def _number(value: int | None) -> Text:
    return Text("" if value is None else str(value))


def _shortened(name: str) -> str:
    return name if len(name) <= _WIDEST_METRIC else f"..{name[2 - _WIDEST_METRIC :]}"


def _line(text: str, style: str = "") -> Text:
    return Text(display.printable(text[:300]).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
