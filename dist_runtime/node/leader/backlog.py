"""The runs that a job has yet to do."""

import contextlib
from collections.abc import Callable

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.status_writer import StatusWriter


class Backlog:
    """The runs that the job was submitted for. Every method may block on the file system or on SLURM.

    Attributes:
        writers: One for each run that the job holds and has not finished, in the order in which to do them.
    """

    def __init__(self, context: JobContext, may_write: Callable[[], bool]) -> None:
        self._context, self._may_write = context, may_write
        self._all = self._first_writers()
        self.writers = [writer for writer in self._all if writer.is_ours and not writer.is_cancelled()]

    @property
    def states(self) -> set[str]:
        """The states of all the runs that the job has had."""
        return {writer.status.state for writer in self._all}

    def open(self) -> None:
        """Make sure that the job holds a run, if any is left for it."""

    def succeed_earlier_lives(self) -> None:
        """Stop any that lives on where SLURM has given a node up, and settle the runs that they have left."""
        self._close_earlier_lives()
        for writer in [each for each in self._all if each.is_ours]:
            if not writer.settle() and writer in self.writers:
                self.remove(writer)

    def claim(self, *, is_idle: bool) -> StatusWriter | None:
        """Take on one more run. With `is_idle`, the job ends if there is none."""
        return None

    def has_runs(self, besides: StatusWriter | None = None) -> bool:
        """Whether any run is left for the job."""
        return any(writer is not besides and not writer.is_cancelled() for writer in list(self.writers))

    def remove(self, writer: StatusWriter) -> None:
        """Take out a run that will not go on, once its status has been written."""
        self.writers.remove(writer)

    def write_all(self, **changes: object) -> None:
        """Change the status of every run that the job holds."""
        # The first run last: whoever sees that it has changed finds the others changed too.
        for writer in reversed(self.writers):
            writer.write(**changes)
            writer.catch_up()

    def hand_back(self, reason: str) -> None:
        """Put the runs on record as not submitted."""
        self.write_all(reason=reason, handed_back_by=self._context.batch.number)

    def pass_on(self, successor: str) -> bool:
        """Put on record that another job goes on in this one's place. False if the disk refuses."""
        self.write_all(job_id=successor)
        return not any(writer.trouble for writer in self.writers)

    def close(self) -> None:
        """Note that this life of the job will write no more."""

    def _close_earlier_lives(self) -> None:
        with contextlib.suppress(OSError):
            for life in self._context.job.task.earlier_lives:
                if not self._context.record.claim_closing(life):  # so it began, and closed those before it
                    return

    def _first_writers(self) -> list[StatusWriter]:
        return [StatusWriter(self._context, run, self._may_write) for run in self._context.runs]
