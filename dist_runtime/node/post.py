"""All that a supervisor knows from its start."""

from dataclasses import dataclass

from dist_runtime.record.folder import RunRecord, SweepRecord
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
    def hosts_leader(self) -> bool:
        return self.job.task.node_rank == self.job.task.local_id == 0
