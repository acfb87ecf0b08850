"""How a rank's attempt ended, told to the supervisor once."""

import os
import re
import socket
import sys
import traceback
from types import TracebackType

from dist_runtime.errors import Interrupted
from dist_runtime.rank.link import Link
from dist_runtime.rank.messages import Failed, Finished, Stopped
from dist_runtime.record import exceptions
from dist_runtime.record.status import Failure

MAX_TRACEBACK = 30_000

_FALLOUT = re.compile(
    "Connection (reset|closed) by peer|Broken pipe|Connection was likely closed|Socket closed"
    "|ncclRemoteError|remote process exited|NCCL communicator was aborted|gloo/transport/tcp/pair"
)


class Outcome:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._told: Finished | Failed | Stopped | None = None

    @property
    def is_settled(self) -> bool:
        return self._told is not None

    @property
    def exit_status(self) -> int:
        if isinstance(self._told, Stopped):
            return os.EX_TEMPFAIL
        return 0 if isinstance(self._told, Finished) else 1

    def finished(self) -> None:
        self._tell(Finished())

    def raised(self, error: BaseException) -> None:
        """Record why the rank ends. In a process that the app forked, the error just goes on its way."""
        if not self._link.is_ours:
            raise error
        if self.is_settled:
            return
        if isinstance(error, Interrupted):
            self._tell(Stopped())
            return
        rank = self._link.assignment.rank
        failure = describe_failure(error, rank)
        self._tell(Failed(failure))
        if rank != 0:  # rank 0 shares the job's log, which is for the cause alone
            print(failure.report, file=sys.stderr, flush=True)

    def _tell(self, report: Finished | Failed | Stopped) -> None:
        self._told = report
        self._link.send(report)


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
        rank=rank,
        what=what[: exceptions.MAX_MESSAGE],
        traceback=text if len(text) < MAX_TRACEBACK else f"...\n{text[-MAX_TRACEBACK:]}",
        exception=remote if isinstance(error, Exception) else None,
        is_fallout=isinstance(error, RuntimeError) and _FALLOUT.search(remote.message) is not None,
    )


def _from_the_app(error: BaseException) -> TracebackType | None:
    """The traceback without the frames by which we called the app."""
    link = error.__traceback__
    while link is not None and link.tb_next is not None:
        if not str(link.tb_frame.f_globals.get("__name__")).startswith(("dist_runtime.", "runpy")):
            break
        link = link.tb_next
    return link
