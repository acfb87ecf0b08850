"""What a rank and its supervisor say to each other, one JSON line each."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from dist_runtime.record import folder
from dist_runtime.record.plan import Code, Layout, Run, Sweep
from dist_runtime.record.search import Search
from dist_runtime.record.status import Failure

COMMAND_VARIABLE = "DIST_RUNTIME_COMMAND"

# Ranks find this out from their loaders, and the leader from their last steps. One text makes it one warning.
UNEQUAL_STEPS = (
    "The ranks take unequal numbers of steps, so after an interruption they would not go on from where each "
    "one was. Give every rank the same number of batches, as DistributedSampler does, and call step() on all."
)


class Assignment(Struct, frozen=True, tag=True):
    """The first thing that a rank is told."""

    sweep_dir: str
    sweep: Sweep
    code: Code
    run: Run
    layout: Layout
    first_job_id: str
    attempt: int
    rank: int
    notice_s: int
    scratch_dir: str
    has_own_log: bool  # else it writes to the job's streams
    env: dict[str, str]
    search: Search | None = None  # if the run is a trial
    takes_snapshots: bool = False
    ranks_on_node: int = 1  # in all slots

    @property
    def output_dir(self) -> Path:
        return folder.output_dir(self.sweep, self.run, self.first_job_id)

    @property
    def record(self) -> folder.SweepRecord:
        return folder.SweepRecord(Path(self.sweep_dir))

    @property
    def run_record(self) -> folder.RunRecord:
        return self.record.run(self.run.index)


class Stop(Struct, frozen=True, tag=True):
    """Save and leave at the next step boundary that all ranks can agree on."""


class Finished(Struct, frozen=True, tag=True):
    """The task function returned, and rank 0 has stored the result."""

    result: Any = None


class Quit(Struct, frozen=True, tag=True):
    """The task function ends by `sys.exit(0)`, which is also how frameworks answer SIGTERM."""


class Failed(Struct, frozen=True, tag=True):
    """The rank has raised an exception, or could not be started."""

    failure: Failure


class Listening(Struct, frozen=True, tag=True):
    """This app answers a Stop."""

    can_resume: bool = False


class Saved(Struct, frozen=True, tag=True):
    """A checkpoint of this step is committed. None if the app has saved without telling its step."""

    step: int | None
    folder: str = ""


class Stopped(Struct, frozen=True, tag=True):
    """The task function left early, as asked."""


class Terminated(Struct, frozen=True, tag=True):
    """This rank was sent SIGTERM, and lives on."""


class Warned(Struct, frozen=True, tag=True):
    """Something puts the run's result at risk. The text gives the cause and the cure."""

    text: str


class Rehearsing(Struct, frozen=True, tag=True):
    """The ranks stop at this step because `check_resume` wants them restarted."""


class Reached(Struct, frozen=True, tag=True):
    """A trial has logged its search's metric for the first time at or after a rung's step."""

    rung: int
    step: int
    value: float


class GroupProgress(Struct, frozen=True):
    """One rank's part in a group of ranks that all make the same collectives."""

    size: int
    joined: int  # how many collectives it has begun
    pending: str = ""  # the first of them that has not completed, such as "all_reduce"
    is_ours: bool = False  # counted by us, so a rank that does not list it has never joined it


class Collectives(Struct, frozen=True):
    """How far a rank has come with its peers."""

    groups: dict[str, GroupProgress] = {}
    awaited: list[tuple[int, str]] = []  # the peer and the name of each send or recv that is pending
    is_leaving: bool = False  # it is in destroy_process_group(), which can wait for the other ranks
    unwinding: Failure | None = None  # the exception whose `finally` or `except` has made that call


class Quiet(Struct, frozen=True, tag=True):
    """This rank has not moved for some seconds, or has finished. With None, it moves again."""

    collectives: Collectives | None


class Exited(Struct, frozen=True, tag=True):
    """The rank's process has ended. The fork server writes this on the link, after all that the rank said."""

    status: int
    last_words: str = ""
    ran_out_of_memory: bool = False
    was_idle: bool = False  # it had long passed no step boundary
    native_error: str = ""  # what C++ code printed as it aborted the process


Report = (
    Finished
    | Quit
    | Failed
    | Listening
    | Saved
    | Stopped
    | Terminated
    | Warned
    | Rehearsing
    | Reached
    | Quiet
    | Exited
)
