"""Runs in words. What users wrote is never read as markup or as a terminal's codes."""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

from dist_runtime.sweep import overrides
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system.words import count_of

STYLES = {
    "completed": "green",
    "running": "cyan",
    "pending": "yellow",
    "failed": "red",
    "cancelled": "magenta",
}


def printable(text: str) -> str:
    """The text with control characters escaped, all but newlines and tabs."""
    text = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda odd: ascii(odd[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def counts(views: Sequence[RunState]) -> str:
    """A summary such as "4 runs: 1 completed, 3 running"."""
    found = Counter[str](view.state for view in views)
    states = ", ".join(f"{found[state]} {state}" for state in STYLES if state in found)
    return count_of(len(views), "run") + (f": {states}" if states else "")


def shared_overrides(views: Sequence[RunState]) -> list[str]:
    """The overrides that every run has."""
    texts = [overrides.as_texts(view.run.overrides) for view in views]
    varying = overrides.varying_keys(texts)
    return [
        f"{key}={value}".rstrip("=")
        for each in texts[:1]
        for key, value in each.items()
        if key not in varying
    ]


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


def number(value: float) -> str:
    """A metric's value in brief."""
    return str(value) if isinstance(value, int) and abs(value) < 10**7 else f"{value:.4g}"


def duration(seconds: float | None) -> str:
    """A time in brief, as in "45 s", "12 min" or "3.5 h"."""
    if seconds is None:
        return ""
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
