"""All that a supervisor knows from its start."""

from dataclasses import dataclass
from pathlib import Path

from dist_runtime.record.folder import RunRecord, SweepRecord, output_dir
from dist_runtime.record.plan import Batch, Run, Sweep
from dist_runtime.scheduler.interface import Job


@dataclass(frozen=True)
class Post:
    sweep_record: SweepRecord
    sweep: Sweep
    batch: Batch
    job: Job

    @property
    def run(self) -> Run:
        return self.batch.runs[self.job.task.position]

    @property
    def record(self) -> RunRecord:
        return self.sweep_record.run(self.run.index)

    @property
    def script_file(self) -> Path:
        return self.sweep_record.script_file(self.batch.number)

    def output_dir(self, first_job_id: str) -> Path:
        return output_dir(self.sweep, self.run, first_job_id)

    @property
    def hosts_leader(self) -> bool:
        return self.job.task.node_rank == self.job.task.local_id == 0
