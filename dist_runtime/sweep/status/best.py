"""Where a search stands, and whether another plugin's sweeper has been cut short."""

import socket
import time
from collections.abc import Sequence

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.search import Search, SweeperEnd
from dist_runtime.search import trials
from dist_runtime.sweep import overrides
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system import files, processes
from dist_runtime.system.words import count_of

_BETWEEN_BATCHES_S = 120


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
    """A search's best trial in words. Empty for any other sweep."""
    if search is None or (best := best_trial(search, views)) is None:
        return ""
    view, value = best
    texts = overrides.as_texts(view.run.overrides)
    point = " ".join(f"{key}={texts[key]}" for key in search.names if key in texts)
    stopped = sum(each.stopped_early for each in views)
    which = "Best so far" if any(each.is_live for each in views) else "Best"
    text = f"{which}: {search.metric or 'result'} {value:.6g} in trial {view.index} ({point})"
    if stopped:
        text += f"; {stopped} stopped early" + (", this one too" if view.stopped_early else "")
    return display.printable(text)


def why_cut_short(record: SweepRecord, views: Sequence[RunState]) -> str:
    """A warning if the sweep's sweeper is gone, and had more runs to ask for."""
    try:
        end = files.read(record.sweeper_file, SweeperEnd)
    except (OSError, files.DamagedRecord):
        return ""
    if end.has_ended or (end.n_trials is not None and len(views) >= end.n_trials) or _is_at_work(end, views):
        return ""
    so_far = f"{len(views)} of its {end.n_trials} trials" if end.n_trials else count_of(len(views), "run")
    return (
        f"This sweep was cut short: its sweeper ended after {so_far}, and asks for no more. "
        "hydra/sweeper=dist_search needs no process to stay alive."
    )


def _is_at_work(end: SweeperEnd, views: Sequence[RunState]) -> bool:
    if end.host == socket.gethostname():
        return processes.lives_since(end.pid, end.since)
    last_end = max((view.last.ended or 0 for view in views if view.last), default=0)
    return any(view.is_live for view in views) or time.time() - last_end < _BETWEEN_BATCHES_S
