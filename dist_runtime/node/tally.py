"""What the leader has heard of one attempt. It does no I/O."""

import signal
from dataclasses import dataclass, field

from dist_runtime.rank.messages import Exited, Failed, Finished, Listening, Report, Saved, Stopped, Terminated
from dist_runtime.record.status import Failure
from dist_runtime.system.processes import describe_exit


@dataclass
class Tally:
    world_size: int
    finished: set[int] = field(default_factory=set)
    stopped: set[int] = field(default_factory=set)
    exited: set[int] = field(default_factory=set)
    failures: list[Failure] = field(default_factory=list)  # as they arrived: nodes' clocks need not agree
    signals: dict[int, Failure] = field(default_factory=dict)  # each as it reads if SLURM did not send it
    lost: list[Failure] = field(default_factory=list)
    is_listening: bool = False
    saved_step: int | None = None
    saved_blind: bool = False

    def hear(self, rank: int, host: str, report: Report) -> None:
        match report:
            case Finished():
                self.finished.add(rank)
            case Stopped():
                self.stopped.add(rank)
            case Failed(failure):
                self.failures.append(failure)
            case Listening():
                self.is_listening = True
            case Saved(step):
                self.saved_step, self.saved_blind = step, step is None
            case Terminated():
                self.signalled(signal.SIGTERM, host, rank)
            case Exited():
                self._exit(rank, host, report)

    def signalled(self, number: int, host: str, rank: int | None = None) -> None:
        what = f"was sent {signal.Signals(number).name}, though SLURM is not ending the job"
        self.signals.setdefault(number, Failure(host=host, rank=rank, what=what))

    def lose(self, host: str) -> None:
        self.lost.append(Failure(host=host, what="was lost: its node died, or it was killed"))

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self.world_size

    @property
    def cause(self) -> Failure | None:
        """The first failure that is not the echo of another."""
        own = [failure for failure in self.failures if not failure.is_fallout]
        return next(iter(own + self.lost + self.failures), None)

    @property
    def is_over(self) -> bool:
        """Nothing is left that is worth waiting for."""
        cause = self.cause
        if cause is not None and not cause.is_fallout:
            return cause.rank is None or cause.rank in self.exited
        return len(self.exited) == self.world_size

    def _exit(self, rank: int, host: str, report: Exited) -> None:
        self.exited.add(rank)
        if rank in self.finished or rank in self.stopped or any(seen.rank == rank for seen in self.failures):
            return
        what = describe_exit(report.status) + (" before its task had finished" if report.status >= 0 else "")
        if report.status == -signal.SIGKILL:
            what += " (often the out-of-memory killer)"
        self.failures.append(Failure(host=host, rank=rank, what=what, traceback=report.last_words))
