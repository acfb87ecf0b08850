"""A run that has ended, as the `JobReturn` that a sweeper expects."""

import copy

from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf, flag_override

from dist_runtime.rank.config import place_run
from dist_runtime.record import exceptions, folder, results
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Sweep
from dist_runtime.record.status import RunStatus
from dist_runtime.sweep.planning import PlannedRun


class RunFailed(CompactHydraException):
    """A run ended without a result, and without an exception of its own to show for it."""


def explain(status: RunStatus, *, in_full: bool) -> str:
    last = status.attempts[-1] if status.attempts else None
    cause = "" if last is None or last.failure is None else last.account if in_full else last.failure.headline
    return ("\n" if in_full else "; ").join(filter(None, [cause, status.reason]))


def job_return(record: SweepRecord, sweep: Sweep, planned: PlannedRun, status: RunStatus) -> JobReturn:
    config = planned.config
    output_dir = str(folder.output_dir(sweep, planned.run, status.first_job_id))
    place_run(config, planned.run, status.first_job_id)
    config.hydra.runtime.output_dir = output_dir
    overrides = OmegaConf.to_container(config.hydra.overrides.task) or []
    returned = JobReturn(
        overrides=[str(text) for text in overrides],
        cfg=_without_hydra(config),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        working_dir=output_dir if _changes_dir(config) else sweep.cwd,
        task_name=sweep.task_name,
    )
    returned.status, returned.return_value = _outcome(record, planned.run.index, status)
    return returned


def _outcome(record: SweepRecord, index: int, status: RunStatus) -> tuple[JobStatus, object]:
    if status.state != "completed":
        return JobStatus.FAILED, _error(index, status)
    path = record.run(index).result_file
    try:
        return JobStatus.COMPLETED, results.read_result(path)
    except Exception as error:
        cure = "Return numbers, or plain containers of them."
        return JobStatus.FAILED, RunFailed(
            f"Run {index} completed, but {path} does not load here: {error!r}. {cure}"
        )


def _error(index: int, status: RunStatus) -> Exception:
    failure = status.failure
    if failure is None or failure.exception is None or status.attempts[-1].ended_by != "crash":
        return RunFailed(f"Run {index} has no result: {explain(status, in_full=False)}")
    error = exceptions.rebuild(failure.exception)
    vars(error)["__notes__"] = [f"(in run {index}, rank {failure.rank} on {failure.host})"]
    return error


def _without_hydra(config: DictConfig) -> DictConfig:
    task_config = copy.deepcopy(config)
    with flag_override(task_config, ["readonly", "struct"], False):
        del task_config["hydra"]
    return task_config


def _changes_dir(config: DictConfig) -> bool:
    chdir = config.hydra.job.chdir
    return str(config.hydra.runtime.get("version_base")) == "1.1" if chdir is None else bool(chdir)
