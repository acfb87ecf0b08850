"""Waiting for runs: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Collection

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dist_runtime.errors import UsageError
from dist_runtime.sweep.holds import Releaser
from dist_runtime.sweep.status import best, display
from dist_runtime.sweep.status.events import MANY_RUNS, EventLog
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.status.table import make_table
from dist_runtime.sweep.submit.submitter import Submitter

log = logging.getLogger(__name__)

_COUNTS_EVERY_S = 30
_FEED_EVERY_S = 60
_FEED_AFTER_AN_END_S = 3
_FEED_AGAIN_S = 10


def watch(submitter: Submitter, indices: Collection[int] | None = None) -> list[RunState]:
    """Show those runs, or all, until none is live, and return them.

    Meanwhile it submits what the site had no room for, and releases jobs that are held by accident.
    """
    sweep_state = submitter.sweep_state
    pace, releaser = _Pace(submitter), Releaser(sweep_state)

    def look(asking: bool = False) -> tuple[list[RunState], list[RunState]]:
        everything = sweep_state.look(asking=asking)
        views = [view for view in everything if indices is None or view.index in indices]
        screen.show(views, best.summary(sweep_state.contents.search, everything))
        return everything, views

    with _Screen(sweep_state) as screen:
        while True:
            is_asking = sweep_state.scheduler.is_due()
            everything, views = look(is_asking)
            if not any(view.is_live for view in views):
                break
            if is_asking:
                releaser.release(everything)
            pace.feed_if_room(everything)
            sweep_state.scheduler.pause(meanwhile=look)
    if not screen.has_table:
        lines = display.counts(views), best.summary(sweep_state.contents.search, everything)
        log.info("%s", "\n".join(filter(None, lines)))
    return views


class _Screen(contextlib.ExitStack):
    """Tells what has happened to the runs, above their table if there is a terminal for it."""

    def __init__(self, sweep_state: SweepState) -> None:
        super().__init__()
        self._console, self._live = Console(), None
        # A local run that is alone has the terminal to itself, and tells of its own restarts.
        batches = sweep_state.contents.batches.values()
        is_ours = not sweep_state.is_local or any(batch.logs for batch, _ in batches)
        self.has_table = is_ours and self._console.is_terminal and sys.stdout.isatty()
        if self.has_table:
            self._live = self.enter_context(Live(console=self._console, auto_refresh=False))
        self._events = EventLog(tells_routine=not self.has_table, tells_restarts=is_ours)
        self._counted, self._counts = time.monotonic(), ""

    def show(self, views: list[RunState], footer: str) -> None:
        for level, text in self._events.since_last(views):
            if self._live:
                self._console.print(
                    Text(text, "red" if level > logging.WARNING else "yellow"), soft_wrap=True
                )
            else:
                log.log(level, "%s", text)
        if self._live:
            rows = max(5, self._console.height - 7)
            self._live.update(make_table(views, rows, self._console.width, footer), refresh=True)
        elif len(views) > MANY_RUNS and time.monotonic() - self._counted > _COUNTS_EVERY_S:
            self._counted, before, self._counts = time.monotonic(), self._counts, display.counts(views)
            if self._counts != before:
                log.info("%s", self._counts)


class _Pace:
    """Submits held-back runs when jobs of the sweep have ended, and else seldom: other jobs count too."""

    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._tried = time.monotonic() if submitter.held_by else -float("inf")
        self._most_queued = self._queued_when_tried = 0
        self._refusal = ""

    def feed_if_room(self, views: list[RunState]) -> None:
        queued = len({view.job_id for view in views if view.is_live and view.job_id})
        self._most_queued = max(self._most_queued, queued)
        if not (self._submitter.in_doubt or any(view.is_unsubmitted for view in views)):
            return
        room, waited_s = self._most_queued - queued, time.monotonic() - self._tried
        pause_s = _FEED_AFTER_AN_END_S if queued != self._queued_when_tried else _FEED_AGAIN_S
        if waited_s > (pause_s if room else _FEED_EVERY_S):
            try:
                self._submitter.feed(max(room, 1) if self._submitter.held_by else sys.maxsize)
            except UsageError as refusal:  # a drained partition, say, may be back before the last job ends
                if not queued:
                    raise
                self._warn_once(str(refusal))
            self._tried, self._queued_when_tried = time.monotonic(), queued

    def _warn_once(self, refusal: str) -> None:
        if refusal != self._refusal:
            log.warning("The remaining runs are not submitted, and will be tried again. %s", refusal)
        self._refusal = refusal
