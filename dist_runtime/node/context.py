"""All that a supervisor knows from its start."""

from dataclasses import dataclass
from pathlib import Path

from dist_runtime.record.folder import RunRecord, SweepRecord
from dist_runtime.record.plan import Batch, Run, Sweep
from dist_runtime.scheduler.interface import Job


@dataclass(frozen=True)
class JobContext:
    """The sweep, the batch and the job that a supervisor works for."""

    sweep_record: SweepRecord
    sweep: Sweep
    batch: Batch
    job: Job

    @property
    def runs(self) -> list[Run]:
        return self.batch.runs_of(self.job.task.position)

    @property
    def record(self) -> RunRecord:
        """The record of the job's first run, which also holds what concerns the whole job."""
        return self.sweep_record.run(self.runs[0].index)

    @property
    def script_file(self) -> Path:
        return self.sweep_record.script_file(self.batch.number)

    @property
    def hosts_leader(self) -> bool:
        return self.job.task.node_rank == self.job.task.local_id == 0
