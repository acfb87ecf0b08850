"""A sweep's results as flat rows, for `load_results()` and `dist-sweep results`."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dist_runtime.cli import formats
from dist_runtime.cli.selection import Opened, open_sweep, sweeps_below
from dist_runtime.errors import UsageError
from dist_runtime.rank.checkpoint import directory
from dist_runtime.record import metrics
from dist_runtime.record.folder import RECORD_NAME
from dist_runtime.sweep import overrides
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState

log = logging.getLogger(__name__)

Row = dict[str, Any]

_OURS = {"index", "state", "result", "checkpoint"}
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def load_results(dir: str | os.PathLike[str], *, history: bool = False) -> list[Row]:
    """A row for each run of a sweep, as `pandas.DataFrame` takes them.

    A row has `index`, `state`, each override, the last value of each metric, `result` and `checkpoint`.

    Args:
        dir: A sweep's folder or one above it. Also the folder of a run or sweep without our launchers.
        history: Give a row for each step of each run instead, with `index`, `step` and the metrics.
    """
    return list(read_rows(os.fspath(dir), history=history))


def read_rows(folder: str | None, *, history: bool) -> Iterable[Row]:
    """`load_results`, which reads the histories only as their rows are taken."""
    foreign = _without_launcher(Path(folder or ".").absolute())
    if foreign and not (folder is None and _has_sweep()):
        return (
            _history_rows(foreign.items())
            if history
            else _same_columns(map(_foreign_row, foreign, foreign.values()))
        )
    opened = open_sweep(folder)
    views = opened.sweep_state.look(asking=not history)
    for problem in opened.problems_with(views):
        log.warning("%s", display.printable(problem))
    if history:
        return _history_rows(
            (view.index, path) for view in views if view.attempts and (path := opened.output_dir(view))
        )
    return _same_columns(_row(opened, view) for view in views)


def _has_sweep() -> bool:
    """Whether the other commands find one here. A script may have left stray metrics in the project."""
    with contextlib.suppress(UsageError):
        return bool(sweeps_below(Path.cwd()))
    return False


def _row(opened: Opened, view: RunState) -> list[Row]:
    saved_in = next((Path(each.saved_in) for each in reversed(view.attempts) if each.saved_in), None)
    folder = opened.locate(saved_in) if saved_in else opened.output_dir(view)
    return [
        {"index": view.index, "state": view.state},
        overrides.as_values(view.run.overrides),
        view.metrics,
        dict(_spread("result", view.result)),
        {"checkpoint": _newest_checkpoint(folder) if view.attempts else None},
    ]


def _foreign_row(index: int, output_dir: Path) -> list[Row]:
    import yaml

    path = output_dir / ".hydra" / "overrides.yaml"
    return [
        {"index": index, "state": None},
        overrides.as_values(yaml.safe_load(path.read_bytes()) if path.exists() else []),
        metrics.latest_of(metrics.read_kept(metrics.history_file(output_dir))),
        {"result": None},
        {"checkpoint": _newest_checkpoint(output_dir)},
    ]


def _same_columns(runs: Iterable[list[Row]]) -> list[Row]:
    """Join each run's five parts into a row. A name that is taken gets its kind before it."""
    parts = list(runs)
    columns: dict[str, tuple[int, str]] = {}
    for place, kind in enumerate(["", "overrides.", "metrics.", "", ""]):
        names = dict.fromkeys(name for run in parts for name in run[place])
        for name in ["result", *names] if place == 3 else names:
            is_taken = bool(kind) and (name in columns or name.partition(".")[0] in _OURS)
            columns[kind * is_taken + name] = place, name
    return [{column: run[place].get(name) for column, (place, name) in columns.items()} for run in parts]


def _history_rows(runs: Iterable[tuple[int, Path]]) -> Iterator[Row]:
    for index, output_dir in runs:
        for step, values in metrics.read_history(metrics.history_file(output_dir)).items():
            named = {
                f"metrics.{name}" if name in ("index", "step") else name: each
                for name, each in values.items()
            }
            yield {"index": index, "step": step, **named}


def _spread(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _spread(f"{name}.{key}", each)
    else:
        yield name, float(value) if isinstance(value, str) and value in _NOT_FINITE else value


def _newest_checkpoint(folder: Path | None) -> str | None:
    try:
        return next(map(str, directory.find_in(folder) if folder else []), None)
    except OSError:
        return None


def _without_launcher(folder: Path) -> dict[int, Path]:
    """The runs that have logged metrics in or just below this folder, if no sweep of ours has made them."""
    if any((each / RECORD_NAME).exists() for each in (folder, *folder.parents)) or not folder.is_dir():
        return {}
    if metrics.history_file(folder).exists():
        return {0: folder}
    if not (folder / "multirun.yaml").exists():
        return {}
    found = sorted(
        (each.parent for each in folder.glob("*/.hydra")), key=lambda each: (len(each.name), each.name)
    )
    is_numbered = all(each.name.isdecimal() for each in found)
    return {int(each.name) if is_numbered else place: each for place, each in enumerate(found)}


def sort_rows(rows: list[Row], key: str) -> list[Row]:
    """The rows by a column, from its highest if the key begins with a minus. NaN and gaps come last."""
    columns = formats.columns_of(rows)
    candidates = (key, key.removeprefix("-"), f"result.{key.removeprefix('-')}")
    if (name := next((each for each in candidates if each in columns), None)) is None:
        if rows:
            raise UsageError(
                f"There is no column {key} to sort by. The columns are: {', '.join(columns[:50])}."
            )
        return rows
    has_value = [row.get(name) is not None and row[name] == row[name] for row in rows]
    ordered = sorted(
        (row for row, has in zip(rows, has_value, strict=True) if has),
        key=lambda row: (0, row[name], "") if isinstance(row[name], int | float) else (1, 0, str(row[name])),
        reverse=key.startswith("-") and name != key,
    )
    return ordered + [row for row, has in zip(rows, has_value, strict=True) if not has]
