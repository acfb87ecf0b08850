"""A scheduler as the launcher sees it, and a job as its own supervisors see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from dist_runtime.record.plan import Batch, Submission


@dataclass(frozen=True)
class Queued:
    """A job as the scheduler lists it."""

    state: str
    reason: str = ""
    is_over: bool = False
    ended: float | None = None


class Scheduler(Protocol):
    """What the login node asks of a scheduler, besides submitting."""

    def pause(self, meanwhile: Callable[[], object] = bool) -> None:
        """Wait for a while, during which jobs make progress. A long wait calls `meanwhile` now and then."""

    def is_due(self) -> bool:
        """Whether enough time has passed to ask the scheduler again."""

    def look(self, jobs: Mapping[str, tuple[Batch, Submission]]) -> dict[str, Queued] | None:
        """Those of the jobs that it still knows. None if it does not answer."""

    def find(self, script: Path, uid: int) -> Submission | None:
        """The job that was made of this script, if it is in the queue. Raises Unreachable."""

    def cancel(self, jobs: Mapping[str, Submission]) -> None: ...

    def release(self, job_id: str, submission: Submission) -> None:
        """Let a held job start, if the scheduler allows it."""


class Unreachable(Exception):
    """The scheduler does not answer, so what was asked of it may or may not have happened."""


class AtLimit(Exception):
    """The site takes no more jobs of this user for now, or not that many."""


class ArrayTooLong(Exception):
    """The site takes arrays of at most `most` jobs."""

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self.most = most


class Cancelled(Exception):
    """The job was cancelled before it could be carried on."""


@dataclass(frozen=True)
class JobView:
    """What the scheduler says is happening to a job."""

    phase: Literal["running", "requeued", "ending", "unknown"]
    cause: Literal["preemption", "timeout", "node_failure", "cancelled"] | None = None
    deadline: float | None = None
    kill_wait_s: float | None = None  # from the SIGTERM to the SIGKILL, if that is due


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
    cluster: str | None = None
    restarts: int = 0  # of the job, before this life

    @property
    def earlier_lives(self) -> list[str]:
        """The latest first."""
        return [life_of(self.job_id, restarts) for restarts in reversed(range(self.restarts))]


def life_of(job_id: str, restarts: int | str) -> str:
    """The name of a SLURM job's life after this many restarts."""
    return f"{job_id}-{restarts}"


@dataclass(frozen=True)
class Peer:
    """One of the user's jobs that has not ended, as another job sees it."""

    life: str
    script: Path
    is_pending: bool
    is_running: bool
    is_held: bool  # by the user, or as a successor


class Job(Protocol):
    """What a supervisor can learn of its job, and do with it."""

    task: Task
    is_foreground: bool  # the launcher shares our terminal and reports for us

    def view(self) -> JobView: ...

    def peers(self) -> dict[str, Peer]:
        """The user's jobs on this cluster, by id. Empty if the scheduler does not answer."""

    def cancel_pending(self, job_ids: list[str]) -> None:
        """Cancel those of these jobs that have not started."""

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        """Those of the nodes that the job can do without, the first ones if not all."""

    def keep_others_off(self, nodes: list[str], batches: Mapping[Path, Batch]) -> None:
        """Keep the pending jobs of these batches, which are given by their scripts, off the nodes."""

    def carry_on(
        self, batch: Batch, script: Path, avoided: list[str], *, prefers_successor: bool
    ) -> str | None:
        """Have the runs started again. Returns the job that will do it, or None for this very process."""

    def withdraw(self, successor: str) -> None:
        """Cancel a successor that has not been released."""

    def give_way(self, successor: str) -> None:
        """Once the record names another job, let that one start, and end this one."""
