"""All that a supervisor knows from its start."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dist_runtime.record.folder import JobRecord, SweepRecord
from dist_runtime.record.plan import Batch, Run, Sweep
from dist_runtime.record.queue import QueueRecord
from dist_runtime.scheduler.interface import Job
from dist_runtime.search.halving import Rungs


@dataclass(frozen=True)
class JobContext:
    """The sweep, the batch and the job that a supervisor works for, and one of the job's slots."""

    sweep_record: SweepRecord
    sweep: Sweep
    batch: Batch
    job: Job
    slot: int = 0

    @property
    def runs(self) -> list[Run]:
        """The runs that the job was submitted for."""
        return self.batch.runs_of(self.job.task.position)

    @property
    def queue(self) -> QueueRecord | None:
        """The queue that the job takes its runs from, if it does."""
        return (
            None
            if self.batch.queue is None
            else QueueRecord(self.sweep_record, self.batch.plan, self.batch.queue)
        )

    @property
    def record(self) -> JobRecord:
        """The record of what concerns the whole job."""
        return (
            self.queue.life(self.job.task.life) if self.queue else self.sweep_record.run(self.runs[0].index)
        )

    @property
    def meeting_file(self) -> Path:
        return self.record.meeting_file(self.job.task.life, self.slot)

    @property
    def script_file(self) -> Path:
        return self.sweep_record.script_file(self.batch.number)

    @property
    def hosts_leader(self) -> bool:
        return self.job.task.node_rank == self.job.task.local_id == 0

    @property
    def has_terminal(self) -> bool:
        """Whether the job's streams are the user's own."""
        return self.job.is_foreground and self.batch.logs is None

    @cached_property
    def rungs(self) -> Rungs | None:
        """The decisions of early stopping, if the job's runs are trials."""
        return Rungs(self.sweep_record, self.batch.search) if self.batch.search else None

    def each_slot(self) -> list["JobContext"]:
        return [replace(self, slot=slot) for slot in range(self.batch.slots.count)]
