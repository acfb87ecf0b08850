"""Where a search stands."""

import math
from collections.abc import Sequence

from dist_runtime.record.search import Search
from dist_runtime.search import trials
from dist_runtime.sweep import overrides
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system.words import nearest


def values(search: Search, views: Sequence[RunState]) -> dict[int, float | None]:
    """The value of each trial that has completed."""
    completed = (view for view in views if view.state == "completed")
    return {
        view.index: trials.value_of(search, view.status, view.metrics) for view in completed if view.status
    }


def best_trial(search: Search, views: Sequence[RunState]) -> tuple[RunState, float] | None:
    """The best so far, with its value."""
    found = values(search, views)
    index = trials.best_of(search, found)
    return next(((view, found[index] or 0.0) for view in views if view.index == index), None)


def summary(search: Search | None, views: Sequence[RunState]) -> str:
    """A search's best trial in words, or why it has none. Empty for any other sweep."""
    if search is None:
        return ""
    if (best := best_trial(search, views)) is None:
        return display.printable(_why_none(search, views))
    view, value = best
    texts = overrides.as_texts(view.run.overrides)
    point = " ".join(f"{key}={texts[key]}" for key in search.names if key in texts)
    stopped = sum(each.stopped_early for each in views)
    which = "Best so far" if any(each.is_live for each in views) else "Best"
    text = f"{which}: {search.metric or 'result'} {value:.6g} in trial {view.index} ({point})"
    if stopped:
        text += f"; {stopped} stopped early" + (", this one too" if view.stopped_early else "")
    return display.printable(text)


def has_only_nan(search: Search | None, views: Sequence[RunState]) -> bool:
    """Whether it is a search whose trials have given values, and all of them NaN."""
    found = [value for value in values(search, views).values() if value is not None] if search else []
    return bool(found) and all(map(math.isnan, found))


def _why_none(search: Search, views: Sequence[RunState]) -> str:
    if has_only_nan(search, views):
        return f"No trial is the best, since each that has completed has {search.metric or 'result'} NaN"
    logged = {name for view in views for name in view.metrics}
    if search.metric and logged and search.metric not in logged:
        return f"No trial has logged {search.metric} yet, but only {nearest(search.metric, logged)}"
    return ""
