"""What the leader has heard of one attempt. It does no I/O."""

import functools
import math
import signal
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from dist_runtime.node.leader import waits
from dist_runtime.node.leader.stacks import name_ranks
from dist_runtime.protocol import failure_kinds
from dist_runtime.protocol.rank_messages import (
    UNEQUAL_STEPS,
    Collectives,
    Exited,
    Failed,
    Finished,
    Listening,
    Quiet,
    Quit,
    Rehearsing,
    Report,
    Saved,
    Stopped,
    Terminated,
    Warned,
)
from dist_runtime.record.status import Failure, Kind, Steps, Usage
from dist_runtime.system.processes import describe_exit

_MOST_WARNINGS = 20
_FAULTS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


@dataclass
class AttemptState:
    """Collects the ranks' reports, the signals and the lost nodes, and works out the root cause."""

    world_size: int
    finished: set[int] = field(default_factory=set)
    stopped: set[int] = field(default_factory=set)
    exited: set[int] = field(default_factory=set)
    failures: list[Failure] = field(default_factory=list)  # as they arrived: nodes' clocks need not agree
    # So that no report makes us search that list: their ranks, and the first that is not secondary.
    _failed: set[int | None] = field(default_factory=set, init=False)
    _first_own: Failure | None = field(default=None, init=False)
    signals: dict[int, Failure] = field(default_factory=dict)  # each as it reads if SLURM did not send it
    lost: list[Failure] = field(default_factory=list)
    hang: Failure | None = None
    quiet: dict[int, Collectives] = field(default_factory=dict)  # of the ranks that stand still or are gone
    _hosts: dict[int, str] = field(default_factory=dict, init=False)
    late_deaths: list[str] = field(default_factory=list)
    result: object = None
    is_cancelled: bool = False  # by `dist-sweep cancel`
    stopped_early_at: int | None = None  # the step of the rung at which its search has ended it
    has_quit: bool = False
    is_listening: bool = False
    can_resume: bool = False
    steps: Steps | None = None
    saved_step: int | None = None
    saved_in: str = ""
    saved_blind: bool = False
    usages: dict[tuple[int, int], Usage] = field(default_factory=dict)  # by node and task
    is_rehearsal: bool = False  # the ranks stop by themselves, for `check_resume`
    may_be_cut_off: bool = False  # we have lost SLURM as well, so the other nodes may be sound
    has_supervisors: bool = True
    job_deadline: float = math.inf  # monotonic; after it there would be no time left to close the attempt
    warnings: list[str] = field(default_factory=list)
    _last_steps: set[int] = field(default_factory=set, init=False)  # of the ranks that have finished

    def hear(self, rank: int, host: str, report: Report, step: int | None = None) -> None:
        """Take in one report of a rank."""
        self._hosts[rank] = host
        match report:
            case Finished(result):
                self._finish(rank, result, step)
            case Quit():
                self.has_quit = True
            case Stopped():
                self.stopped.add(rank)
            case Failed(failure):
                self.fail(replace(failure, host=host, step=step))
            case Listening(can_resume):
                self.is_listening, self.can_resume = True, self.can_resume or can_resume
            case Saved(saved, folder):
                self.saved_in = folder or self.saved_in
                self.saved_step, self.saved_blind = saved, saved is None
            case Warned(text):
                self._warn(text)
            case Rehearsing():
                self.is_rehearsal = True
            case Terminated():
                self.signalled(signal.SIGTERM, host, rank)
            case Quiet(collectives) if collectives is not None:
                self.quiet[rank] = collectives
            case Quiet() if rank not in self.finished:
                self.quiet.pop(rank, None)
            case Exited():
                self._exit(rank, host, report, step)

    def fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        self._failed.add(failure.rank)
        if self._first_own is None and failure.kind != "echo":
            self._first_own = failure

    def signalled(self, number: int, host: str, rank: int | None = None) -> None:
        """Note a signal to a supervisor or, with `rank`, to a rank."""
        what = f"was sent {signal.Signals(number).name}, though SLURM is not ending the job"
        if number not in self.signals or rank is None:
            self.signals[number] = Failure(host, what, "kill", rank)

    def lose(self, host: str, what: str) -> None:
        """Note that a node's supervisor is gone, or cannot go on."""
        self.lost.append(Failure(host, what, "lost"))

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self.world_size and not (
            self.has_quit and signal.SIGTERM in self.signals
        )

    @property
    def why_not_saved(self) -> str:
        """Why ranks that were asked to stop have not saved. Empty if they have, or if the app never does."""
        silent = set(range(self.world_size)) - self.stopped - self.finished
        if not (silent and self.is_listening) or (self.steps and self.saved_step == self.steps.last):
            return ""
        if self.cause is not None:
            return self.cause.headline
        return f"{name_ranks(silent)} had to be ended. Is hydra.launcher.signal_delay_s enough for a save?"

    @property
    def usage(self) -> Usage | None:
        """What the ranks have used, as far as is known."""
        by_node: dict[int, Usage] = defaultdict(Usage)
        for (node, _), usage in self.usages.items():
            by_node[node] = by_node[node].beside(usage, is_same_node=True)
        total = functools.reduce(
            functools.partial(Usage.beside, is_same_node=False), by_node.values(), Usage()
        )
        return total if total.memory_bytes else None

    @property
    def has_notice(self) -> bool:
        """Whether a supervisor was signalled, and not just a rank."""
        return any(sent.rank is None for sent in self.signals.values())

    @property
    def cause(self) -> Failure | None:
        """The root cause: the first failure that did not follow from another."""
        own = self._first_own
        # The loss of a node is noticed late, and all but the app's own exceptions may come from it.
        if self.lost and not (own and own.kind == "exception"):
            return self.lost[0]
        return self.hang or own or next(iter(self.failures), None)

    @property
    def is_over(self) -> bool:
        """Whether nothing is left that is worth waiting for."""
        cause = self.cause
        if self.lost or self.hang:
            return True
        if cause is not None and cause.kind != "echo":
            return cause.rank is None or cause.rank in self.exited
        return len(self.exited) == self.world_size

    @property
    def desertion(self) -> Failure | None:
        """A rank that has returned or is leaving its group, while others wait for it in a collective."""
        gone = {rank for rank, seen in self.quiet.items() if rank in self.finished or seen.is_leaving}
        for wait in waits.find(self.quiet, gone, self.world_size) if gone else []:
            if waiting := set(wait.waiting) - self.finished:
                rank = wait.absent[0]
                if failure := self.quiet[rank].unwinding:
                    return replace(failure, host=self._hosts[rank])
                left = "had already returned" if rank in self.finished else "is in destroy_process_group()"
                what = (
                    f"{left}, and left {name_ranks(waiting)} waiting in {wait.operation}. "
                    "Every rank must make the same collectives, and so the same number of steps."
                )
                return Failure(self._hosts[rank], what, "setup", rank)
        return None

    @property
    def secondary_failures(self) -> str:
        """All that happened besides the cause, in one line."""
        cause = self.cause
        if self.is_complete:
            lingered = self.finished - self.exited
            ending = [f"we ended {name_ranks(lingered)}, which did not exit after finishing"] * bool(lingered)
            return "; ".join([*self.late_deaths[:3], *ending])
        if cause is None:
            return ""
        others = {rank for rank in self._failed if rank is not None} - {cause.rank}
        ended = set(range(self.world_size)) - self.exited - self.finished - others - {cause.rank}
        parts = []
        if cause.kind == "echo" and self.finished:
            parts.append(f"{name_ranks(self.finished)} had already returned, and left the others waiting")
        if others:
            parts.append(f"{name_ranks(others)} failed too")
        if ended and not cause.what.startswith("did not start"):
            parts.append(f"we ended {name_ranks(ended)}")
        parts += [loss.headline for loss in self.lost[:3] if loss is not cause]
        return f"({'; '.join(parts)})" if parts else ""

    def _finish(self, rank: int, result: object, step: int | None) -> None:
        self.finished.add(rank)
        if rank == 0:
            self.result = result
        if step is not None and self.can_resume:
            self._last_steps.add(step)
        if len(self._last_steps) > 1:
            self._warn(UNEQUAL_STEPS)

    def _warn(self, text: str) -> None:
        if text not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(text)

    def _exit(self, rank: int, host: str, report: Exited, step: int | None) -> None:
        self.exited.add(rank)
        what = describe_exit(report.status)
        if rank in self.finished and rank in self.quiet:  # nothing of it is under way any more
            groups = {key: replace(group, pending="") for key, group in self.quiet[rank].groups.items()}
            self.quiet[rank] = Collectives(groups)
        if rank in self.finished and report.status != 0:
            self.late_deaths.append(f"rank {rank} on {host} {what} after its task had finished")
        if rank in self.finished or rank in self.stopped or rank in self._failed:
            return
        if report.status >= 0:
            what += " before its task had finished"
        elif report.ran_out_of_memory:
            what += ", likely for running out of memory: the kernel killed a process for that. "
            what += failure_kinds.MEMORY_CURE
        elif report.native_error:
            what += f": {report.native_error.splitlines()[0]}"
        details = "\n".join(filter(None, [report.native_error, report.last_words]))
        self.fail(Failure(host, what, _kind(report, has_trained=step is not None), rank, step, details))


def _kind(report: Exited, has_trained: bool) -> Kind:
    if report.status >= 0:
        return "exception"
    if report.ran_out_of_memory:
        return "memory"
    if has_trained and failure_kinds.OUT_OF_MEMORY.search(report.native_error):
        return "exception"
    if report.native_error:
        return failure_kinds.of_message(report.native_error) or "fault"
    # NCCL's threads end a process that is stuck by aborting it, and they are not Python's.
    if report.status == -signal.SIGABRT and report.was_idle and "Current thread" not in report.last_words:
        return "hang"
    return "fault" if -report.status in _FAULTS else "kill"
