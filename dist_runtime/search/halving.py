"""Asynchronous successive halving, in the form that only stops trials.

At each rung a trial goes on if it is among the best 1 / `reduction_factor` of those that have got there.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Collection

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.search import Decision, Search
from dist_runtime.search.trials import badness
from dist_runtime.system import files


def stops(search: Search, value: float, others: Collection[float]) -> bool:
    """Whether a trial with this value at a rung is stopped, given those of the trials before it."""
    if search.early_stopping is None:
        return False
    places = math.ceil((len(others) + 1) / search.early_stopping.reduction_factor)
    better = sum(badness(search, other) < badness(search, value) for other in others)
    return math.isnan(value) or better >= places


class Rungs:
    """Makes each trial's decision at each rung once, and keeps it on record."""

    def __init__(self, record: SweepRecord, search: Search) -> None:
        self._record, self._search = record, search
        self._values: dict[int, dict[str, float]] = defaultdict(dict)  # by rung and file

    def decide(self, index: int, rung: int, step: int, value: float) -> Decision:
        """The decision that is on record, or else a new one."""
        path = self._record.rung_dir(rung) / f"{index}.json"
        if (decision := files.read_if_present(path, Decision)) is None:
            decision = Decision(step, value, stops(self._search, value, self._values_at(rung)))
            files.write(path, decision)
        return decision

    def _values_at(self, rung: int) -> list[float]:
        known, folder = self._values[rung], self._record.rung_dir(rung)
        for name in files.names_in(folder):
            if name not in known and not name.startswith("."):
                with contextlib.suppress(files.DamagedRecord, FileNotFoundError):
                    known[name] = files.read(folder / name, Decision).value
        return list(known.values())
