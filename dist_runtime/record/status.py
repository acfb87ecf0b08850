"""What supervisors write about a run: its attempts, and how each one ended."""

from typing import Literal

from msgspec import Struct

from dist_runtime.record.exceptions import RemoteException

State = Literal["pending", "running", "completed", "failed", "cancelled"]
EndedBy = Literal["completed", "timeout", "preemption", "crash", "node_failure", "cancelled"]


class Failure(Struct, frozen=True):
    host: str
    what: str
    rank: int | None = None
    traceback: str = ""
    exception: RemoteException | None = None
    is_fallout: bool = False  # it reads like the echo of a failure elsewhere

    @property
    def headline(self) -> str:
        who = "the supervisor" if self.rank is None else f"rank {self.rank}"
        return f"{who} on {self.host} {self.what}"

    @property
    def report(self) -> str:
        return f"{self.headline}\n{self.traceback}".rstrip()


class Attempt(Struct, frozen=True):
    job_id: str
    hosts: list[str]
    started: float
    ended: float | None = None
    ended_by: EndedBy | None = None
    failure: Failure | None = None
    saved_step: int | None = None
    saved_blind: bool = False  # the app stopped through should_stop() without telling its step


class RunStatus(Struct, frozen=True):
    state: State
    first_job_id: str
    job_id: str  # the job that has the run now
    attempts: list[Attempt]
    reason: str = ""  # why it is pending again, or why it will not go on

    @property
    def is_finished(self) -> bool:
        return self.state in ("completed", "failed")

    @property
    def failure(self) -> Failure | None:
        return self.attempts[-1].failure if self.attempts else None
