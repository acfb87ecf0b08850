"""Runs as words and as a table. What users wrote is never read as markup or as a terminal's codes."""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from dist_runtime.sweep.status.run_state import RunState

_STYLES = {
    "completed": "green",
    "running": "cyan",
    "pending": "yellow",
    "failed": "red",
    "cancelled": "magenta",
}
_FIRST_SHOWN = ("failed", "running", "cancelled", "completed", "pending")


def printable(text: str) -> str:
    """The text with control characters escaped, all but newlines and tabs."""
    text = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda odd: ascii(odd[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"


def counts(views: Sequence[RunState]) -> str:
    """A summary such as "4 runs: 1 completed, 3 running"."""
    found = Counter[str](view.state for view in views)
    states = ", ".join(f"{found[state]} {state}" for state in _STYLES if state in found)
    return runs(len(views)) + (f": {states}" if states else "")


def explain(view: RunState, *, in_full: bool) -> str:
    """Why a run is where it is: the cause first."""
    last = view.last
    if last is None or last.failure is None:
        return view.reason
    cause = last.account if in_full else last.failure.headline
    return ("\n" if in_full else "; ").join(filter(None, [cause, view.reason]))


def warnings(views: Sequence[RunState]) -> list[str]:
    """Each warning about a result once, with the runs that have it."""
    found = defaultdict(list)
    for view in views:
        for text in view.warnings:
            found[text].append(f"#{view.index}")
    return [f"Warning in {_some_runs(names)}: {text}" for text, names in found.items()]


def remarks(views: Sequence[RunState]) -> list[str]:
    """What the user can do for the runs, each once."""
    held = sorted({str(view.job_id) for view in views if view.is_held})
    advice = {view.status.advice: None for view in views if view.status and view.status.advice}
    return [
        *advice,
        *([f"To start the jobs that are held: scontrol release {','.join(held)}"] if held else []),
    ]


def _some_runs(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f"{'runs' if names[1:] else 'run'} {', '.join(names[:5])}{more}"


def result_text(view: RunState) -> str:
    """A run's return value as one short text."""
    result = view.result
    if isinstance(result, float):
        return f"{result:.6g}"
    if result is None:
        return ""
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)


def step_of(view: RunState) -> int | None:
    """The last step that a run is known to have done."""
    return next((attempt.steps.last for attempt in reversed(view.attempts) if attempt.steps), None)


def table(views: Sequence[RunState], most_rows: int) -> Table:
    """The table of runs. Past `most_rows`, the failed and the running come first."""
    shown = views
    if len(views) > most_rows:
        chosen = sorted(views, key=lambda view: _FIRST_SHOWN.index(view.state))[:most_rows]
        shown = sorted(chosen, key=lambda view: view.index)
    hidden = f" ({len(views) - len(shown)} not shown)" if len(shown) < len(views) else ""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    grid.caption, grid.caption_justify, grid.caption_style = counts(views) + hidden, "left", "bold"
    for name in ("run", "overrides", "state", "nodes", "attempt", "step", "result"):
        is_number = name in ("run", "attempt", "step")
        grid.add_column(name, justify="right" if is_number else "left", no_wrap=is_number or name == "state")
    for view in shown:
        grid.add_row(*_cells(view))
    return grid


def _cells(view: RunState) -> list[Text]:
    hosts = view.last.hosts if view.last and view.state != "pending" else []
    nodes = ",".join(hosts) if len(hosts) < 3 else f"{hosts[0]} +{len(hosts) - 1}"
    step = step_of(view)
    if view.state == "completed":
        outcome = _line(result_text(view))
    elif view.state == "running":
        outcome = _line(view.last.warning if view.last else "", "dim")
    else:
        outcome = _line(view.reason if view.is_live else explain(view, in_full=False), "dim")
    return [
        Text(str(view.index)),
        _line(" ".join(view.run.overrides)),
        Text(view.state, _STYLES[view.state]),
        _line(nodes),
        Text(str(len(view.attempts) - 1) if view.attempts else ""),
        Text("" if step is None else str(step)),
        outcome,
    ]


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text[:300]).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
