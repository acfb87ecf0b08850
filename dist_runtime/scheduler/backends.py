"""The choice between SLURM and this machine. All else goes by the interface, or by what this returns."""

import os

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Batch
from dist_runtime.scheduler.interface import Job
from dist_runtime.scheduler.local import LocalJob, LocalScheduler
from dist_runtime.scheduler.slurm import SlurmScheduler
from dist_runtime.scheduler.slurm_job import SlurmJob

AnyScheduler = LocalScheduler | SlurmScheduler


def make_scheduler(*, is_local: bool) -> AnyScheduler:
    """The scheduler as the login node sees it."""
    return LocalScheduler() if is_local else SlurmScheduler()


def current_job(record: SweepRecord, batch: Batch, *, is_local: bool) -> Job:
    """The job that this supervisor is a task of."""
    if is_local:
        return LocalJob(os.environ)
    return SlurmJob(os.environ, batch, record.relay_dir)
