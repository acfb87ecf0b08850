"""What is worth telling about a sweep since it was last looked at. It does no I/O."""

import logging
import re
from collections.abc import Iterator, Sequence

from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system.words import first_few

MANY_RUNS = 50

_NEVER_LIFTS = re.compile(
    r"Partition(TimeLimit|NodeLimit|Config|Inactive)|DependencyNeverSatisfied|BadConstraints|JobHeld|held"
    r"|Invalid|Max\w+Per(Job|Node)|(QOS|Account)NotAllowed"
)


class EventLog:
    """Turns changes in the runs' states into messages, each told once."""

    def __init__(self, *, tells_routine: bool, tells_restarts: bool) -> None:
        self._tells_routine, self._tells_restarts = tells_routine, tells_restarts
        self._seen: dict[int, RunState] = {}
        self._told: set[str] = set()

    def since_last(self, views: Sequence[RunState]) -> Iterator[tuple[int, str]]:
        """Yield a logging level and a message for each change since the last call."""
        for view in views:
            before = self._seen.get(view.index)
            self._seen[view.index] = view
            if view is not before:
                for level, text in self._of_run(view, before):
                    if level > logging.INFO or (self._tells_routine and len(views) <= MANY_RUNS):
                        yield level, display.printable(f"Run #{view.index} {text}")

    def _of_run(self, view: RunState, before: RunState | None) -> Iterator[tuple[int, str]]:
        last = view.last
        if self._tells_restarts:
            yield from ((logging.WARNING, f"warning: {text}") for text in view.warnings if self._is_new(text))
            yield from self._of_attempts(view, before)
        if view.not_finite and view.state == "running" and self._is_new(f"{view.index} diverges"):
            yield logging.WARNING, f"has {view.metrics[view.not_finite[0]]} in {view.not_finite[0]}"
        if view.status and view.status.advice and self._is_new(view.status.advice):
            yield logging.WARNING, f"note: {view.status.advice}"
        if (
            view.state == "pending"
            and not (view.is_held or view.is_stuck)
            and _NEVER_LIFTS.search(view.reason)
            and self._is_new(view.reason)
        ):
            yield (
                logging.WARNING,
                f"is pending for {view.reason}, which waiting will not lift: scontrol show job {view.job_id}",
            )
        elif before is not None and (before.state, before.reason) == (view.state, view.reason):
            return
        elif view.state == "running" and last is not None and last.ended_by is None and self._tells_restarts:
            yield logging.INFO, f"running on {first_few(last.hosts, 4)}"
        elif view.state == "pending" and view.reason:
            yield logging.INFO, f"pending: {view.reason}"
        elif view.state == "completed":
            result = display.result_text(view)[:200]
            text = ("stopped early" if view.stopped_early else "completed") + (
                f": {result}" if result else ""
            )
            if last and last.secondary_failures:
                yield logging.WARNING, f"{text} ({last.secondary_failures})"
            else:
                yield logging.INFO, text
        elif view.is_halted:
            if self._is_new(view.reason):
                yield logging.ERROR, f"and those after it are not started: {view.reason}"
        elif not view.is_live:
            cause = last.failure.what if last and last.failure else view.reason
            level = logging.ERROR if view.state == "failed" else logging.INFO
            yield level, f"{view.state}: {display.explain(view, in_full=self._is_new(cause))}"

    def _of_attempts(self, view: RunState, before: RunState | None) -> Iterator[tuple[int, str]]:
        known = sum(attempt.ended_by is not None for attempt in before.attempts) if before else 0
        for number, attempt in list(enumerate(view.attempts))[known:]:
            if attempt.plan != view.plan:
                continue
            if attempt.warning and self._is_new(attempt.warning):
                yield logging.WARNING, f"is slow, or hangs. {attempt.warning}"
            if attempt.ended_by is None or (attempt is view.last and not view.is_live):
                continue
            if attempt.failure is None:
                yield (
                    logging.INFO,
                    f"goes on after a {attempt.ended_by.replace('_', ' ')} in attempt {number}",
                )
            else:
                text = attempt.account if self._is_new(attempt.failure.what) else attempt.failure.headline
                yield logging.WARNING, f"goes on after attempt {number}: {text}"

    def _is_new(self, text: str) -> bool:
        """Whether this text has not been told yet. The same traceback from a hundred runs is shown once."""
        is_new = text not in self._told
        self._told.add(text)
        return is_new
