"""How a rank's attempt ended, told to the supervisor once."""

import os
import sys

from dist_runtime.errors import Interrupted
from dist_runtime.protocol.rank_messages import Failed, Finished, Quiet, Stopped
from dist_runtime.rank import collectives, usage
from dist_runtime.rank.link import Link
from dist_runtime.record.status import Failure
from dist_runtime.worker.failures import describe_failure


class Outcome:
    """Reports the first way in which the rank ends, and gives the exit status for it."""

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

    def finished(self, result: object) -> None:
        self._link.send(Quiet(collectives.look()))
        self._tell(Finished(result))

    def raised(self, error: BaseException) -> None:
        """Record why the rank ends. In a process that the app forked, the error just goes on its way."""
        if not self._link.is_ours:
            raise error
        if self.is_settled:
            return
        if isinstance(error, Interrupted):
            self._tell(Stopped())
            return
        failure = self.describe(error)
        self._tell(Failed(failure))
        if self._link.assignment.has_own_log:  # the job's log is for the cause alone
            print(failure.report, file=sys.stderr, flush=True)

    def describe(self, error: BaseException) -> Failure:
        assignment = self._link.assignment
        return describe_failure(error, assignment.rank, has_gpus=assignment.layout.device == "cuda")

    def _tell(self, report: Finished | Failed | Stopped) -> None:
        usage.note()
        self._told = report
        self._link.send(report)
