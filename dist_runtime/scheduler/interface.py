"""A scheduler as the launcher sees it, and a job as its own supervisors see it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from dist_runtime.record.plan import Batch


class Scheduler(Protocol):
    def pause(self) -> None:
        """Let the jobs get on for a while."""

    def ended(self, job_ids: list[str]) -> dict[str, str]:
        """Those of the jobs that are known to be over, each with a phrase that says how."""

    def last_words(self, job_id: str) -> str:
        """The end of what the job wrote to its logs."""


class Cancelled(Exception):
    """The job was cancelled before it could be carried on."""


@dataclass(frozen=True)
class JobView:
    """What the scheduler says is happening to a job."""

    phase: Literal["running", "requeued", "ending", "unknown"]
    cause: Literal["preemption", "timeout", "node_failure", "cancelled"] | None = None
    deadline: float | None = None


@dataclass(frozen=True)
class Task:
    """A supervisor's place in its job."""

    job_id: str
    life: str  # differs each time that the job starts
    position: int  # in the batch
    node_rank: int
    local_id: int
    node_name: str  # as SLURM knows it, which need not be the host name
    node_names: list[str]
    cpus: int


class Job(Protocol):
    task: Task
    is_attended: bool  # the launcher shares our terminal and reports for us

    def view(self) -> JobView: ...

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        """Those of the nodes that the job can do without, the first ones if not all."""

    def carry_on(self, batch: Batch, script: Path, avoided: list[str]) -> str | None:
        """Have the run started again. Returns the job that will do it, or None for this very process."""
