"""What supervisors and their leader say to each other, and what a fork server is told."""

import struct

from msgspec import Struct

from dist_runtime.protocol.rank_messages import Report
from dist_runtime.record.plan import Code, Layout, Run, Slots
from dist_runtime.record.status import Steps, Usage

# Stored batch scripts hold this name, so it must go on working.
SUPERVISOR_MODULE = "dist_runtime.node.supervisor"
# Raise it with any change below. The tasks of one job can differ if the package is upgraded as they start.
VERSION = 3
HEARTBEAT_S = 1

# A supervisor's commands to its fork server.
FORK, CLEAR, CHECK_GPUS = b"f", b"c", b"g"
# Its one command to the parent of several slots' fork servers, which comes with the new server's socket.
SLOT_NUMBER = struct.Struct("H")


class ForkServerConfig(Struct, frozen=True):
    """A fork server's one argument."""

    control_fd: int
    register_fd: int
    layout: Layout
    slots: Slots
    local_ranks: list[int]
    rendezvous_timeout_s: int
    binds_cpus: bool
    preload: list[str] | None
    import_root: str | None
    code: Code
    scratch_dir: str


def scratch_dir_of(first: str, slot: int) -> str:
    """A slot's temporary folder, given that of the first."""
    return f"{first}-{slot}" if slot else first


class AttemptId(Struct, frozen=True):
    """A run's index in its sweep, and the attempt's number in that run."""

    run: int
    number: int


class OfAttempt(Struct, frozen=True, tag=True, kw_only=True):
    """A message about one attempt. Whoever has moved on to another ignores it."""

    attempt: AttemptId | None = None


# From a supervisor


class Hello(Struct, frozen=True, tag=True):
    """A supervisor's first message."""

    token: str
    node_rank: int
    local_id: int
    host: str
    version: int = 0  # releases without the field


class Notice(Struct, frozen=True, tag=True):
    """The supervisor was sent this signal, which concerns the whole job."""

    signal: int


class Heartbeat(OfAttempt, frozen=True):
    """The supervisor is alive, and this is how far its ranks are."""

    steps_passed: int = 0
    is_busy: bool = False  # a rank is saving, restoring or staging
    is_stopped: bool = False  # a rank has been sent SIGSTOP
    steps: Steps | None = None  # rank 0's
    usage: Usage = Usage()


class FromRank(OfAttempt, frozen=True):
    """A rank's report, with the step that the rank was at."""

    rank: int
    report: Report
    step: int | None = None


class Stack(OfAttempt, frozen=True):
    """A rank's Python stacks, as faulthandler prints them."""

    rank: int
    host: str
    text: str
    beats: int
    was_stopped: bool = False


class Dumped(OfAttempt, frozen=True):
    """The task has sent all of its stacks."""


class Cleared(OfAttempt, frozen=True):
    """The task has killed its ranks, and nothing more of the attempt will come from it."""

    is_clean: bool  # no process of it is left


# From the leader


class Alive(Struct, frozen=True, tag=True):
    """The answer to a Hello that is accepted, and to every Heartbeat."""


class Start(Struct, frozen=True, tag=True):
    """Fork the ranks of this attempt."""

    attempt: AttemptId
    run: Run
    first_job_id: str
    master_address: str
    master_port: int
    doubts_gpus: bool = False  # the last attempt ended in a way that a GPU may have caused
    takes_snapshots: bool = True


class AskToStop(OfAttempt, frozen=True):
    """Have the ranks save and leave at a step boundary."""


class Dump(OfAttempt, frozen=True):
    """Send each rank's stacks."""

    is_doomed: bool  # the ranks are about to be killed, so a dump that crashes one does no harm


class Clear(OfAttempt, frozen=True):
    """Kill every process of the attempt."""


class Leave(Struct, frozen=True, tag=True):
    """Exit with this status."""

    status: int


ToLeader = Hello | Notice | Heartbeat | FromRank | Stack | Dumped | Cleared
FromLeader = Alive | Start | AskToStop | Dump | Clear | Leave
