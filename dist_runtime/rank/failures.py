"""An exception in a rank, as the failure that goes on record."""

import re
import socket
import traceback
from types import TracebackType

from dist_runtime.errors import RendezvousError, StartupError
from dist_runtime.record import exceptions
from dist_runtime.record.status import Failure, Kind

MAX_TRACEBACK = 30_000

# torch raises nearly everything as a RuntimeError, so only the words tell them apart. The first match counts.
_KINDS: list[tuple[Kind, str]] = [
    ("hang", r"Timed out waiting \d+ms for|collective operation timeout|Operation timed out!"),
    ("hang", "^CheckpointError: .* timed out waiting for other ranks"),
    ("echo", "Connection (reset|closed) by peer|Broken pipe|Connection was likely closed|Socket closed"),
    ("echo", "ncclRemoteError|remote process exited|NCCL communicator was aborted|gloo/transport/tcp/pair"),
    ("kill", r"DataLoader worker .* (is killed by signal|exited unexpectedly$)"),
    ("exception", "out of memory"),
    ("fault", "device-side assert|illegal memory access"),
    ("cuda", r"(CUDA|HIP|NCCL|cuDNN) (driver )?(error|initialization|unknown)|CUBLAS_STATUS|nccl\w+Error"),
    ("rendezvous", "^Dist(Network|Store)Error|connectFullMesh"),
]


def describe_failure(error: BaseException, rank: int) -> Failure:
    error = error.with_traceback(_from_the_app(error))
    remote = exceptions.describe(error)
    text = "".join(traceback.format_exception(error))
    first_line = remote.message.strip().partition("\n")[0]
    if isinstance(error, SystemExit):
        what = f"called sys.exit({error.code!r})"
    else:
        what = f"raised {remote.name}" + (f": {first_line}" if first_line else "")
    return Failure(
        host=socket.gethostname(),
        what=what[: exceptions.MAX_MESSAGE],
        kind=_kind(error, f"{remote.name}: {remote.message}"),
        rank=rank,
        traceback=text if len(text) < MAX_TRACEBACK else f"...\n{text[-MAX_TRACEBACK:]}",
        exception=remote if isinstance(error, Exception) else None,
    )


def _kind(error: BaseException, text: str) -> Kind:
    if isinstance(error, StartupError):
        return "rendezvous" if isinstance(error, RendezvousError) else "setup"
    matching = (kind for kind, pattern in _KINDS if re.search(pattern, text))
    return next(matching, "exception") if isinstance(error, RuntimeError) else "exception"


def _from_the_app(error: BaseException) -> TracebackType | None:
    """The traceback without the frames by which we called the app."""
    link = error.__traceback__
    while link is not None and link.tb_next is not None:
        if not str(link.tb_frame.f_globals.get("__name__")).startswith(("dist_runtime.", "runpy")):
            break
        link = link.tb_next
    return link
