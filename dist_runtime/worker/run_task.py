"""Hydra's job, as one rank runs it."""

import functools
import os
import sys
from typing import Any, NoReturn

from dist_runtime.compat import guards, internals, sigterm
from dist_runtime.compat.hydra_main import Task
from dist_runtime.errors import Interrupted
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Assignment, Quit, Terminated
from dist_runtime.rank import link
from dist_runtime.rank.checkpoint import writers
from dist_runtime.record import results
from dist_runtime.scheduler.environment import WORK_DIR_VARIABLE
from dist_runtime.system import disk
from dist_runtime.worker.outcome import Outcome


def run_task(task: Task, assignment: Assignment, outcome: Outcome) -> NoReturn:
    """Run the task as a Hydra job, report how it went, and exit.

    So what follows the `@hydra.main` call runs on the login node only.
    """
    try:
        value = _run_job(_reporting(task, outcome), assignment)
        if not outcome.is_settled:
            if assignment.rank == 0:
                _store_result(assignment, value)
            outcome.finished(results.summarise(value) if assignment.rank == 0 else None)
            _leave_group()
    except BaseException as error:
        outcome.raised(error)
    sys.exit(outcome.exit_status)


def _run_job(task: Task, assignment: Assignment) -> object:
    guards.check(*internals.HYDRA)
    # Imported only now: with preload=false, the app's own top-level code comes first.
    from hydra.core.utils import JobStatus, run_job

    from dist_runtime.compat import hydra_callbacks, hydra_config, hydra_versions

    os.chdir(assignment.sweep.cwd)
    loader = hydra_config.make_loader(assignment.sweep)
    composed = hydra_config.compose(loader, assignment)
    callbacks = hydra_callbacks.for_rank(composed, assignment)
    if work_dir := os.environ.get(WORK_DIR_VARIABLE):
        composed.hydra.sweep.dir = os.path.abspath(composed.hydra.sweep.dir)
        os.chdir(work_dir)
    returned = run_job(
        task_function=task,
        config=composed,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=hydra_versions.make_context(loader, callbacks),
    )
    return returned.return_value if returned.status is JobStatus.COMPLETED else None


def _reporting(task: Task, outcome: Outcome) -> Task:
    """Report a failure as it happens. Hydra would first turn it into a value and run the callbacks."""

    @functools.wraps(task, updated=())
    def reporting(config: Any) -> Any:
        try:
            return _call(task, config)
        except BaseException as error:
            outcome.raised(error)
            raise

    return reporting


def _call(task: Task, config: Any) -> Any:
    """Call the task function. Raises Interrupted if it has left early because it was asked to."""
    from dist_runtime.rank import metric_log, objective
    from dist_runtime.rank.checkpoint import occupancy, trainings

    value = None
    try:
        value = task(config)
    except SystemExit as leaving:
        supervisor = link.current()
        was_asked = supervisor is not None and (supervisor.stopped_at or sigterm.app_has_handled_one())
        if supervisor is None or not (leaving.code in (None, 0) or was_asked):
            raise
        supervisor.send(Quit())
    writers.wait_for_all()
    trainings.current().commit_rescued()
    if (supervisor := link.current()) is None:
        return value
    if supervisor.stopped_at:
        if supervisor.assignment.rank == 0:
            supervisor.send(supervisor.stopped_at)
        raise Interrupted
    if sigterm.app_has_handled_one():
        supervisor.send(Terminated())
        raise Interrupted
    if supervisor.assignment.run.check is None:
        trainings.current().warn_of_last_steps()
    metric_log.flush()  # whoever sees that the run has completed finds its last metrics
    occupancy.leave()  # and may use its folder
    if supervisor.assignment.search is not None and supervisor.assignment.rank == 0:
        objective.check(supervisor, supervisor.assignment.search, value)
    return value


def _store_result(assignment: Assignment, value: object) -> None:
    try:
        path = assignment.run_record.result_file
        with progress.own.busy():
            disk.insist(lambda: results.write_result(path, value))
    except OSError:
        raise
    except Exception as error:
        raise TypeError(
            f"The run finished, but its return value cannot be pickled for the sweeper ({error}). "
            "Return numbers, or plain containers of them."
        ) from None


def _leave_group() -> None:
    """Destroy the process group, which can abort the interpreter's exit if it is still up."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        distributed.destroy_process_group()
