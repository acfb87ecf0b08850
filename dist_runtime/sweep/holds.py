"""Releasing jobs that SLURM or a dying job has left held, a few times each."""

import logging
from collections import Counter

from dist_runtime.scheduler.interface import Scheduler
from dist_runtime.sweep.status.state import RunState

log = logging.getLogger(__name__)

MOST_RELEASES = 3


class Releaser:
    """Releases held jobs, and leaves one alone that is held again and again."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._holds: Counter[str] = Counter()

    def release(self, views: list[RunState]) -> None:
        """Call it once for each answer of the scheduler."""
        for job_id, view in {view.job_id: view for view in views if view.is_held}.items():
            if job_id is None or view.submission is None:
                continue
            self._holds[job_id] += 1
            if self._holds[job_id] <= MOST_RELEASES:
                log.warning("Releasing job %s of run #%d, which is held", job_id, view.index)
                self._scheduler.release(job_id, view.submission)
            elif self._holds[job_id] == MOST_RELEASES + 1:
                log.warning("Run #%d is held again, and is left so: %s", view.index, view.reason)
