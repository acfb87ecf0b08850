"""What supervisors and their leader say to each other, one JSON line each."""

from msgspec import Struct

from dist_runtime.rank.messages import Report, Stop

# A supervisor and its template need only a byte.
FORK, CLEAR = b"f", b"c"


class Hello(Struct, frozen=True, tag=True):
    token: str
    node_rank: int
    local_id: int
    host: str


class FromRank(Struct, frozen=True, tag=True):
    rank: int
    report: Report


class Notice(Struct, frozen=True, tag=True):
    signal: int


class Cleared(Struct, frozen=True, tag=True):
    """No process of the attempt is left in this task."""


class Start(Struct, frozen=True, tag=True):
    attempt: int
    first_job_id: str
    master_address: str
    master_port: int


class Clear(Struct, frozen=True, tag=True):
    """End every process of the attempt."""


class Leave(Struct, frozen=True, tag=True):
    status: int


class Welcome(Struct, frozen=True, tag=True):
    """The Hello reached the right leader."""


ToLeader = Hello | FromRank | Notice | Cleared
FromLeader = Welcome | Start | Stop | Clear | Leave
