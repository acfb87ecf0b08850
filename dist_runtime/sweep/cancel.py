"""`dist-sweep cancel`: for good, also for a run that is between two jobs or shares its job with others."""

import logging
from collections.abc import Collection
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Sweep
from dist_runtime.scheduler.interface import Unreachable
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState

log = logging.getLogger(__name__)


def cancel_runs(sweep_state: SweepState, indices: Collection[int]) -> list[int]:
    """Mark the runs as cancelled and end their jobs. Returns those that were live."""
    chosen = {view.index: view for view in sweep_state.look() if view.index in indices and view.is_live}
    # Marked first. A job that we have not heard of, such as a successor, then ends by itself.
    for view in chosen.values():
        sweep_state.record.run(view.index).cancel(view.plan)
    views = sweep_state.look(asking=False)
    shared = sweep_state.jobs_of(view for view in views if view.is_live and view.index not in chosen)
    theirs = sweep_state.jobs_of(view for view in views if view.index in chosen)
    jobs = {job_id: submission for job_id, (_, submission) in theirs.items() if job_id not in shared}
    try:
        sweep_state.scheduler.cancel(jobs)
    except Unreachable as error:
        raise UsageError(
            f"The runs are cancelled and their jobs will end themselves, but scancel failed: {error}"
        ) from None
    return list(chosen)


def refuse_a_copy(sweep_state: SweepState, sweep: Sweep) -> None:
    """Raise UsageError if this folder is a copy of a sweep that is still in its place."""
    if SweepRecord(Path(sweep.folder)).path.exists() and not sweep_state.record.is_home_of(sweep):
        raise UsageError(
            f"This is a copy of the sweep in {sweep.folder}, and its jobs are that one's. Use that folder."
        )


def await_stops(sweep_state: SweepState, indices: Collection[int]) -> None:
    """A run that was cancelled a moment ago is live until it has saved."""

    def stopping(views: list[RunState]) -> list[int]:
        live = (view for view in views if view.is_live and view.index in indices)
        return [view.index for view in live if sweep_state.record.run(view.index).is_cancelled(view.plan)]

    if left := stopping(sweep_state.look(asking=False)):
        log.info("Waiting for cancelled runs to save and stop: %s", " ".join(map(str, left)))
        while (
            stopping(sweep_state.look(asking=sweep_state.scheduler.is_due()))
            and sweep_state.queue is not None
        ):
            sweep_state.scheduler.pause()
