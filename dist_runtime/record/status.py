"""What supervisors write about a run: its attempts, and how each one ended."""

from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from dist_runtime.record.exceptions import RemoteException
from dist_runtime.record.plan import Run, Slots

State = Literal["pending", "running", "completed", "failed", "cancelled"]
EndedBy = Literal["completed", "timeout", "preemption", "crash", "hang", "node_failure", "cancelled"]
Kind = Literal[
    "exception",  # the app's own, or its call to exit
    "fault",  # a segfault or the like, which may be a bug or the machine
    "kill",
    "memory",  # a kill for lack of it, which is no node's fault
    "cuda",
    "rendezvous",
    "hang",
    "lost",  # a supervisor is gone or silent, or never came
    "gpus",  # the node cannot use them
    "setup",  # no other attempt could do better
    "echo",  # a secondary failure: it reads as if another rank's had caused it
]

CANCELLED = "it was cancelled"  # a run's reason


class Failure(Struct, frozen=True):
    """What went wrong, and on which rank and host."""

    host: str
    what: str
    kind: Kind
    rank: int | None = None
    step: int | None = None  # the steps that this rank had done, if the app tells them
    traceback: str = ""
    exception: RemoteException | None = None

    @property
    def headline(self) -> str:
        who = "the supervisor" if self.rank is None else f"rank {self.rank}"
        return f"{who} on {self.host} {self.what}"

    @property
    def report(self) -> str:
        return f"{self.headline}\n{self.traceback}".rstrip()


class Steps(Struct, frozen=True):
    """Rank 0's first and latest step boundary in an attempt. The numbers are there if the app tells them."""

    first: int | None
    last: int | None
    first_at: float
    last_at: float
    saving_s: float  # how long saves have held training up between the two
    last_saving_s: float  # and since
    expected: int | None = None  # the step at which the training will end


class Usage(Struct, frozen=True):
    """What an attempt, or a part of it, has used."""

    memory_bytes: int = 0  # the peak of a node
    cpu_s: float = 0
    gpu_bytes: int = 0  # the most that torch's allocator has held of one GPU
    gpu_size_bytes: int = 0

    def at_least(self, other: "Usage") -> "Usage":
        """The larger of each."""
        return Usage(*map(max, astuple(self), astuple(other)))

    def beside(self, other: "Usage", *, is_same_node: bool) -> "Usage":
        """What two parts have used together."""
        memory = self.memory_bytes + other.memory_bytes if is_same_node else self.memory_bytes
        return Usage(memory, self.cpu_s + other.cpu_s).at_least(self).at_least(other)


class Attempt(Struct, frozen=True):
    """One life of a run's ranks."""

    plan: int
    job_id: str
    hosts: list[str]
    started: float
    ended: float | None = None
    ended_by: EndedBy | None = None
    # The end that SLURM announced. It counts as `ended_by` if the job is killed before we write one.
    announced_end: EndedBy | None = field(default=None, name="omen")
    failure: Failure | None = None
    secondary_failures: str = field(default="", name="fallout")  # what followed from it, in one line
    warning: str = ""  # the latest, about a long silence
    lost_hosts: list[str] = []
    steps: Steps | None = None
    saved_step: int | None = None
    saved_blind: bool = False  # the app stopped through should_stop() without telling its step
    can_resume: bool = False  # the app has a Checkpointer
    started_late: bool = False  # other runs had used up some of its job's time
    life: str = ""  # of its job
    disk_trouble: str = ""  # why the sweep folder could not be written as the attempt failed
    slots: Slots = Slots()  # of its job
    slot: int = 0
    usage: Usage | None = None
    saved_in: str = ""  # the folder of its last checkpoint
    result: Any = None  # the run's, if this completed it; `resume --set` may take the run further

    @property
    def presumed_end(self) -> EndedBy:
        """If nobody has closed it, it was killed by SLURM or went down with all of its nodes."""
        return self.announced_end or "node_failure"

    @property
    def account(self) -> str:
        """The cause first, and then what followed from it."""
        return "\n".join(filter(None, [self.failure.report if self.failure else "", self.secondary_failures]))


class RunStatus(Struct, frozen=True):
    """The content of a run's `status.json`."""

    format: int
    state: State
    plan: int
    first_job_id: str
    job_id: str  # the job that has the run now
    attempts: list[Attempt]
    reason: str = ""  # why it is pending again, or why it will not go on
    result: Any = None  # the return value, as far as JSON can show it
    warnings: list[str] = []  # of what puts the result at risk, from all attempts
    advice: str = ""  # on the resources that the job has
    handed_back_by: int | None = None  # the batch whose job found no room for a successor
    stopped_early_at: int | None = None  # the step at which a search has decided so

    @property
    def is_live(self) -> bool:
        return self.state in ("pending", "running")

    @property
    def stopped_early(self) -> bool:
        return self.stopped_early_at is not None

    def has_completed(self, run: Run) -> bool:
        """Whether the run, as its overrides are now, has completed."""
        return self.state == "completed" and self.plan >= run.changed_in

    @property
    def is_finished(self) -> bool:
        return self.state in ("completed", "failed")
