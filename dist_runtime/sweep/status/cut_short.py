"""Whether another plugin's sweeper has ended before it had asked for all of its runs."""

import socket
import time
from collections.abc import Sequence

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.search import SweeperEnd
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system import files, processes
from dist_runtime.system.words import count_of

_BETWEEN_BATCHES_S = 120


def why_cut_short(record: SweepRecord, views: Sequence[RunState]) -> str:
    """A warning if the sweep's sweeper is gone, and had more runs to ask for."""
    try:
        end = files.read(record.sweeper_file, SweeperEnd)
    except (OSError, files.DamagedRecord):
        return ""
    if end.has_ended or (end.n_trials is not None and len(views) >= end.n_trials) or _is_at_work(end, views):
        return ""
    so_far = f"{len(views)} of its {end.n_trials} runs" if end.n_trials else count_of(len(views), "run")
    return (
        f"This sweep was cut short: its sweeper ended after {so_far}, and asks for no more. "
        "hydra/sweeper=dist_search needs no process to stay alive."
    )


def _is_at_work(end: SweeperEnd, views: Sequence[RunState]) -> bool:
    if end.host == socket.gethostname():
        return processes.lives_since(end.pid, end.since)
    last_end = max((view.last.ended or 0 for view in views if view.last), default=0)
    return any(view.is_live for view in views) or time.time() - last_end < _BETWEEN_BATCHES_S
