"""A trial's rank 0 tells the search of its metric at each rung, and checks at its end that it has a value."""

import numbers
from collections.abc import Iterable

from dist_runtime.errors import ObjectiveError
from dist_runtime.protocol.rank_messages import Reached
from dist_runtime.rank import link, warnings
from dist_runtime.record import metrics, results
from dist_runtime.record.metrics import Line
from dist_runtime.record.search import Search
from dist_runtime.system.words import nearest


class RungWatcher:
    """Finds the metric's first value at or after each rung's step."""

    def __init__(self, supervisor: link.Link) -> None:
        assignment = supervisor.assignment
        self._search = None if assignment.run.has_completed_before else assignment.search
        self._rung, self._has_seen_metric = 0, False

    def follow(self, lines: Iterable[Line]) -> list[Reached]:
        """The rungs that these further lines reach."""
        search, reached = self._search, []
        if search is None or search.early_stopping is None or search.metric is None:
            return []
        for line in lines:
            # Other metrics' steps say nothing, since they may count batches where this one's count epochs.
            if line.step is None or search.metric not in line.values:
                continue
            if not self._has_seen_metric and line.step > search.early_stopping.rung_step(1):
                warnings.warn(
                    f"The trial has passed two rungs without logging {search.metric!r}, so it could not be "
                    "stopped there. Log it earlier, or raise hydra.sweeper.early_stopping.min_steps."
                )
            self._has_seen_metric = True
            while line.step >= search.early_stopping.rung_step(self._rung):
                reached.append(Reached(self._rung, line.step, float(line.values[search.metric])))
                self._rung += 1
        return reached


def check(supervisor: link.Link, search: Search, returned: object) -> None:
    """Raise ObjectiveError unless the trial, which has flushed its metrics, has what the search judges by."""
    if search.metric is None:
        value = results.summarise(returned)
        if isinstance(value, bool) or not (
            isinstance(value, numbers.Real) or value in ("NaN", "Infinity", "-Infinity")
        ):
            raise ObjectiveError(
                f"The search needs a number from each trial, which has returned {str(value)[:100]}. Return "
                "one, or set hydra.sweeper.metric to a name that the app gives to log_metrics."
            )
        return
    logged = metrics.read_latest(supervisor.assignment.run_record.metrics_file)
    if search.metric not in logged:
        logged = metrics.latest_of(metrics.read_kept(metrics.history_file(supervisor.assignment.output_dir)))
    if search.metric not in logged:
        names = nearest(search.metric, logged) or "nothing"
        raise ObjectiveError(
            f"The trial has not logged hydra.sweeper.metric={search.metric}. It has logged {names}. Give "
            "that name to log_metrics, or begin a new search with the key set to one that is logged."
        )
