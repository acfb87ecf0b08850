"""What supervisors and their leader say to each other, one JSON line each."""

from msgspec import Struct

from dist_runtime.protocol.rank_messages import Report, Stop
from dist_runtime.record.plan import Code, Layout
from dist_runtime.record.status import Steps

BEAT_S = 1

# A supervisor and its fork server need only a byte.
FORK, CLEAR, CHECK_GPUS = b"f", b"c", b"g"


class ForkServerConfig(Struct, frozen=True):
    """A fork server's one argument."""

    control_fd: int
    register_fd: int
    layout: Layout
    local_ranks: list[int]
    rendezvous_timeout_s: int
    binds_cpus: bool
    preload: list[str] | None
    import_root: str | None
    code: Code
    scratch_dir: str


class Hello(Struct, frozen=True, tag=True):
    token: str
    node_rank: int
    local_id: int
    host: str


class Heartbeat(Struct, frozen=True, tag=True):
    """This supervisor is alive, and this is how its ranks are."""

    steps_passed: int = 0
    is_busy: bool = False
    is_stopped: bool = False
    steps: Steps | None = None  # rank 0's


class FromRank(Struct, frozen=True, tag=True):
    rank: int
    report: Report
    step: int | None = None


class Notice(Struct, frozen=True, tag=True):
    signal: int


class Stack(Struct, frozen=True, tag=True):
    rank: int
    host: str
    text: str
    beats: int
    was_stopped: bool = False


class Dumped(Struct, frozen=True, tag=True):
    """This task has sent all of its stacks."""


class Cleared(Struct, frozen=True, tag=True):
    """Nothing more of the attempt will come from this task."""

    is_clean: bool  # no process of it is left


class Alive(Struct, frozen=True, tag=True):
    """The leader's answer to a Hello that it accepts, and to every Heartbeat."""


class Start(Struct, frozen=True, tag=True):
    run: int
    attempt: int
    first_job_id: str
    master_address: str
    master_port: int
    doubts_gpus: bool = False  # the last attempt ended in a way that a GPU may have caused


class Dump(Struct, frozen=True, tag=True):
    is_doomed: bool


class Clear(Struct, frozen=True, tag=True):
    """End every process of the attempt."""


class Leave(Struct, frozen=True, tag=True):
    status: int


ToLeader = Hello | Heartbeat | FromRank | Notice | Stack | Dumped | Cleared
FromLeader = Alive | Start | Stop | Dump | Clear | Leave
