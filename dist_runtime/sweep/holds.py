"""Getting jobs going again that SLURM or a dying job has left held, a few times each."""

import contextlib
import logging
from collections import Counter, defaultdict

from msgspec.structs import replace

from dist_runtime.record.plan import FORMAT
from dist_runtime.record.status import RunStatus
from dist_runtime.scheduler.interface import Unreachable
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState

log = logging.getLogger(__name__)

MOST_RELEASES = 3


class Releaser:
    """Releases held jobs, replaces stuck ones, and leaves a job alone that is held again and again."""

    def __init__(self, sweep_state: SweepState) -> None:
        self._record, self._scheduler = sweep_state.record, sweep_state.scheduler
        self._holds: Counter[str] = Counter()

    def release(self, views: list[RunState]) -> None:
        """Call it once for each answer of the scheduler."""
        by_job = defaultdict(list)
        for view in views:
            if view.is_live and view.job_id is not None:
                by_job[view.job_id].append(view)
        for job_id, runs in by_job.items():
            if any(view.is_stuck for view in runs):
                self._hand_back(job_id, runs)
            elif runs[0].is_held:
                self._release(job_id, runs[0])

    def _release(self, job_id: str, view: RunState) -> None:
        self._holds[job_id] += 1
        if self._holds[job_id] <= MOST_RELEASES and view.submission is not None:
            log.warning("Releasing job %s of run #%d, which is held", job_id, view.index)
            self._scheduler.release(job_id, view.submission)
        elif self._holds[job_id] == MOST_RELEASES + 1:
            log.warning("Run #%d is held again, and is left so: %s", view.index, view.reason)

    def _hand_back(self, job_id: str, runs: list[RunState]) -> None:
        """Put a job's runs on record as not submitted, and only then cancel it."""
        batch, submission = runs[0].batch, runs[0].submission
        if batch is None or submission is None:
            return
        log.warning("SLURM will not start job %s again, so another takes its place", job_id)
        with contextlib.suppress(OSError, Unreachable):
            if queue := runs[0].queue:
                queue.record.hand_back()
            for view in [] if queue else runs:
                status = view.status or RunStatus(FORMAT, "pending", view.plan, job_id, job_id, [])
                self._record.run(view.index).write_status(
                    replace(
                        status,
                        state="pending",
                        plan=view.plan,
                        reason="not submitted again yet",
                        handed_back_by=batch.number,
                    )
                )
            self._scheduler.cancel({job_id: submission})
