"""Waiting for runs: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Collection

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dist_runtime.sweep.holds import Releaser
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.events import MANY_RUNS, EventLog
from dist_runtime.sweep.status.state import RunState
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
    console, sweep_state, is_local = Console(), submitter.sweep_state, submitter.sweep_state.is_local
    # A local run has the terminal to itself.
    is_live = console.is_terminal and sys.stdout.isatty() and not is_local
    events = EventLog(tells_routine=not is_live, tells_restarts=not is_local)
    pace, releaser = _Pace(submitter), Releaser(sweep_state)
    counted, counts = time.monotonic(), ""
    with Live(console=console, auto_refresh=False) if is_live else contextlib.nullcontext() as live:
        while True:
            is_asking = sweep_state.scheduler.is_due()
            everything = sweep_state.look(asking=is_asking)
            if is_asking:
                releaser.release(everything)
            views = [view for view in everything if indices is None or view.index in indices]
            for level, text in events.since_last(views):
                if live:
                    console.print(Text(text, "red" if level > logging.WARNING else "yellow"), soft_wrap=True)
                else:
                    log.log(level, "%s", text)
            if live:
                live.update(display.table(views, max(5, console.height - 6)), refresh=True)
            if not any(view.is_live for view in views):
                break
            if not live and len(views) > MANY_RUNS and time.monotonic() - counted > _COUNTS_EVERY_S:
                counted, before, counts = time.monotonic(), counts, display.counts(views)
                if counts != before:
                    log.info("%s", counts)
            pace.feed_if_room(everything)
            sweep_state.scheduler.pause()
    if not live:
        log.info("%s", display.counts(views))
    return views


class _Pace:
    """Submits held-back runs when jobs of the sweep have ended, and else seldom: other jobs count too."""

    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._tried = time.monotonic() if submitter.held_by else -float("inf")
        self._most_queued = self._queued_when_tried = 0

    def feed_if_room(self, views: list[RunState]) -> None:
        queued = len({view.job_id for view in views if view.is_live and view.job_id})
        self._most_queued = max(self._most_queued, queued)
        if not (self._submitter.in_doubt or any(view.is_unsubmitted for view in views)):
            return
        room, waited_s = self._most_queued - queued, time.monotonic() - self._tried
        pause_s = _FEED_AFTER_AN_END_S if queued != self._queued_when_tried else _FEED_AGAIN_S
        if waited_s > (pause_s if room else _FEED_EVERY_S):
            self._submitter.feed(max(room, 1) if self._submitter.held_by else sys.maxsize)
            self._tried, self._queued_when_tried = time.monotonic(), queued
