"""A run that has ended, as the `JobReturn` that a sweeper expects."""

import copy
import dataclasses
import functools
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf, flag_override

from dist_runtime.compat.hydra_config import place_run
from dist_runtime.record import exceptions, folder, results
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Sweep
from dist_runtime.sweep.plan.planner import PlannedRun, Planner
from dist_runtime.sweep.status.display import explain, printable
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system import backoff, disk, files


class RunFailed(CompactHydraException):
    """A run ended without a result. It stands in for the exception, if the run had one."""


class RunReturn(JobReturn):
    """A `JobReturn` whose configs are composed when they are first read, which few sweepers ever do."""

    def __init__(self, planner: Planner, sweep: Sweep, planned: PlannedRun, first_job_id: str) -> None:
        self._planner, self._run, self._first_job_id = planner, planned.run, first_job_id
        self._output_dir = str(folder.output_dir(sweep, planned.run, first_job_id))
        self.overrides = list(planned.run.overrides)
        self.working_dir = self._output_dir if planned.changes_dir else sweep.cwd
        self.task_name = sweep.task_name
        self.status = JobStatus.COMPLETED

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            JobReturn,
            (),
            {field.name: getattr(self, field.name) for field in dataclasses.fields(JobReturn)},
        )

    @functools.cached_property
    def cfg(self) -> DictConfig:  # type: ignore[override]
        task_config = copy.deepcopy(self._config)
        with flag_override(task_config, ["readonly", "struct"], False):
            del task_config["hydra"]
        return task_config

    @functools.cached_property
    def hydra_cfg(self) -> DictConfig:  # type: ignore[override]
        return OmegaConf.masked_copy(self._config, "hydra")

    @functools.cached_property
    def _config(self) -> DictConfig:
        config = self._planner.compose(self._run.overrides, self._run.index)
        place_run(config, self._run, self._first_job_id)
        config.hydra.runtime.output_dir = self._output_dir
        return config


def outcome(record: SweepRecord, view: RunState, *, is_only_printed: bool) -> tuple[JobStatus, object]:
    """The status of a run that has ended, and its return value or exception.

    An exception that Hydra would only print becomes one line, since its traceback has been shown.
    """
    if view.state != "completed":
        return JobStatus.FAILED, _error(view, is_only_printed)
    path = record.run(view.index).result_file
    _await_file(path)
    try:
        return JobStatus.COMPLETED, results.read_result(path)
    except Exception as error:
        cure = "Return numbers, or plain containers of them."
        return JobStatus.FAILED, RunFailed(
            f"Run {view.index} completed, but {path} does not load here: {error!r}. {cure}"
        )


def _await_file(path: Path) -> None:
    """Wait for a file that another machine has written, for as long as a cache may hide it."""
    if not path.exists() and disk.may_show_stale_files(path):
        for _ in backoff.tries(disk.CACHE_S):
            if path.name in files.names_in(path.parent) and path.exists():
                return


def _error(view: RunState, in_short: bool) -> Exception:
    failure = view.last.failure if view.last and view.last.ended_by == "crash" else None
    if in_short or failure is None or failure.exception is None:
        return RunFailed(printable(f"Run {view.index} has no result: {explain(view, in_full=False)}"))
    error = exceptions.rebuild(failure.exception)
    vars(error)["__notes__"] = [f"(in run {view.index}, rank {failure.rank} on {failure.host})"]
    return error
