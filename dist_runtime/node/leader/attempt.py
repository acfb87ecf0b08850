"""The leader's side of one attempt: start the ranks, listen until it is over, and have them killed."""

import asyncio
import contextlib
import logging
import math
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from dist_runtime.node import tasks
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader import restart_policy, stacks
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.node.leader.watchdog import Watchdog
from dist_runtime.node.rendezvous import ControlServer, Member, why_lost
from dist_runtime.protocol.node_messages import (
    HEARTBEAT_S,
    AskToStop,
    AttemptId,
    Clear,
    Cleared,
    Dump,
    Dumped,
    FromRank,
    Heartbeat,
    Notice,
    OfAttempt,
    Stack,
    Start,
    ToLeader,
)
from dist_runtime.protocol.rank_messages import Reached
from dist_runtime.record import folder
from dist_runtime.record.status import EndedBy, Failure
from dist_runtime.system import files, network, processes

log = logging.getLogger(__name__)

T = TypeVar("T")

_AFTER_FAILURE_S = 5  # for the failed rank to exit
_AFTER_SECONDARY_S = 60  # for the cause, whose rank may be in a slow `finally`, or on a node that is gone
_AFTER_FINISH_S = 900  # for threads and exit handlers, such as a tracker's upload
_BEFORE_DEADLINE_S = 4  # to end the ranks, write the record and requeue
_DUMP_S = 10
_CLEAR_S = processes.SLOWEST_DEATH_S + 15
_LEAST_WAIT_S = 2  # for an answer, however close the end of the job is
_DESERTED_S = 30  # for the ranks' reports to settle
_NOTE_EVERY_S = 5


class AttemptMonitor:
    """Fills an `AttemptState` from what the supervisors say, and keeps the attempt's deadlines.

    It never waits for the file system or SLURM while ranks are alive: those calls run in threads beside it.
    """

    def __init__(
        self, context: JobContext, server: ControlServer, writer: StatusWriter, state: AttemptState
    ) -> None:
        self._context, self._server, self._writer, self._state = context, server, writer, state
        self._id = AttemptId(writer.run.index, writer.attempt)
        self._files = ThreadPoolExecutor(1)  # one, so that writes keep their order
        self._recording: asyncio.Future[None] | None = None
        self._watchdog = Watchdog(context.batch.policy.hang_timeout_s)
        self._beats: dict[Member, Heartbeat] = {}
        self._stacks: list[Stack] = []
        self._awaited: set[Member] = set()
        self._answer: type[Dumped | Cleared] = Cleared
        self._gone: set[Member] = set()
        self._deadline = math.inf  # of the attempt
        self._deserted_s = 0.0
        self._inquiries: list[asyncio.Future[None]] = []
        self._decisions: list[asyncio.Future[None]] = []
        self._ticked = self._noted = time.monotonic()
        self._dumps = 0
        self._has_announced = False
        self._announced_end: EndedBy | None = None

    async def run(self) -> None:
        ports, server = self._context.batch.policy.master_ports, self._server
        port = network.reserve_port(ports and range(ports[0], ports[1] + 1))
        # The address at which the last node reached us works for all; a lone node gets loopback.
        address = server.members[-1].channel.own_address
        writer = self._writer
        start = Start(
            self._id,
            writer.run,
            writer.status.first_job_id,
            address,
            port.number,
            doubts_gpus=restart_policy.doubts_gpus(writer.attempts[:-1]),
            takes_snapshots=not restart_policy.has_lacked_memory(writer.attempts),
        )
        server.broadcast(start)
        await self._watch()
        # A job that is about to be left has no need to see its ranks gone, and must not miss its requeue.
        is_leaving = (self._state.has_notice or self._state.lost) and not self._context.job.is_foreground
        late = await self._ask_all(Clear(attempt=self._id), _LEAST_WAIT_S if is_leaving else _CLEAR_S)
        if not is_leaving and time.monotonic() < self._state.job_deadline:  # they have had their time
            for member in late:
                self._state.lose(member.hello.host, "did not end its ranks")
        port.release()
        for task in filter(None, [*self._inquiries, self._recording]):
            task.cancel()
        await asyncio.gather(*self._decisions)
        await asyncio.to_thread(self._files.shutdown)  # the writer's next user is another thread

    async def _watch(self) -> None:
        state = self._state
        while True:
            cause = state.cause
            if cause is not None and cause.kind == "hang" and state.hang is None:
                state.hang = await self._find_hang(is_doomed=True) or cause
            if state.is_over or time.monotonic() > self._deadline:
                return
            await self._hear_one(HEARTBEAT_S / 4)
            self._bound_the_wait()
            if time.monotonic() - self._ticked >= HEARTBEAT_S:
                await self._tick()

    def _bound_the_wait(self) -> None:
        cause = self._state.cause
        if self._state.is_complete:
            patience_s = self._context.batch.policy.hang_timeout_s or _AFTER_FINISH_S
            # The result must be on record before SLURM ends us, or the run would be done again.
            self._end_within(HEARTBEAT_S if signal.SIGTERM in self._state.signals else patience_s)
        elif cause is not None and cause.kind == "echo" and not self._state.finished:
            self._end_within(_AFTER_SECONDARY_S)
        elif cause is not None:
            self._end_within(_AFTER_FAILURE_S)

    async def _tick(self) -> None:
        state, now = self._state, time.monotonic()
        # A longer gap means that we were suspended ourselves, and the ranks with us.
        elapsed_s, self._ticked = min(now - self._ticked, 2 * HEARTBEAT_S), now
        is_first_step = state.steps and not self._writer.status.attempts[-1].steps
        is_recording = self._recording is not None and not self._recording.done()
        if (now - self._noted > _NOTE_EVERY_S or is_first_step) and not is_recording:
            self._noted, self._recording = now, tasks.spawn(self._consult_record())
        # After a signal, a rank may return because the app has answered it in its own way.
        desertion = None if state.failures or state.signals else state.desertion
        self._deserted_s = self._deserted_s + elapsed_s if desertion else 0
        if desertion and self._deserted_s > _DESERTED_S:
            state.fail(desertion)
        alarm = None if state.failures else self._watchdog.tick(elapsed_s, self._beats.values())
        if alarm is None or state.is_complete:
            return
        hang = await self._find_hang(is_doomed=alarm == "hang")
        if alarm == "hang" and not state.failures:
            state.hang = hang

    async def _consult_record(self) -> None:
        """Put the progress on record, and see whether `dist-sweep cancel` has marked the run."""
        state, writer = self._state, self._writer
        noted = writer.status.attempts[-1]
        latest = {"steps": state.steps, "saved_step": state.saved_step, "announced_end": self._announced_end}
        if writer.trouble or any(getattr(noted, name) != value for name, value in latest.items()):
            await self._on_disk(
                writer.note, can_resume=state.can_resume, usage=state.usage, saved_in=state.saved_in, **latest
            )
        if await self._on_disk(writer.is_taken):
            self._end_within(0)  # SLURM has given this node up, and another life or job may have the run
        if not state.is_cancelled and await self._on_disk(writer.is_cancelled):
            state.is_cancelled = True
            self._ask_to_stop()

    async def _judge(self, reached: Reached) -> None:
        """Have the search decide at a rung. It goes on record even if the attempt ends meanwhile."""

        def decide() -> None:
            state, rungs = self._state, self._context.rungs
            with contextlib.suppress(OSError, files.DamagedRecord):  # then the trial goes on
                if rungs is not None and state.stopped_early_at is None:
                    decision = rungs.decide(self._id.run, reached.rung, reached.step, reached.value)
                    state.stopped_early_at = decision.step if decision.stops else None

        await self._on_disk(decide)
        if self._state.stopped_early_at is not None and not self._state.is_complete:
            self._ask_to_stop()

    def _ask_to_stop(self) -> None:
        self._server.broadcast(AskToStop(attempt=self._id))
        self._end_within(self._context.batch.policy.signal_delay_s if self._state.is_listening else 0)

    def _on_disk(self, call: Callable[..., T], *args: object, **kwargs: object) -> asyncio.Future[T]:
        """Queue a call that may block on the file system. It need not be awaited."""
        return tasks.spawn(asyncio.wrap_future(self._files.submit(call, *args, **kwargs)))

    async def _find_hang(self, is_doomed: bool) -> Failure | None:
        """Collect and write every rank's stack, and name the rank that holds up the rest."""
        if is_doomed and (desertion := self._state.desertion):
            return desertion
        # As they were before the dump, which lets a stopped rank move.
        quiet = dict(self._state.quiet)
        self._stacks = []
        await self._ask_all(Dump(is_doomed, attempt=self._id), _DUMP_S)
        gone = {
            seen.rank: stacks.of_exception(seen) for seen in self._state.failures if seen.rank is not None
        }
        found = [*gone.values(), *(stack for stack in self._stacks if stack.rank not in gone)]
        if not found:
            return None
        self._dumps += 1
        path = folder.stacks_log(self._writer.output_dir, self._writer.attempt, self._dumps)
        self._on_disk(_write_stacks, path, stacks.full_report(found, quiet))
        odd = stacks.odd_one_out(found, quiet)
        if not is_doomed:
            warning = (
                f"No step for {self._watchdog.silence_s:.0f} s: {odd.headline}. All stacks are in {path}"
            )
            self._on_disk(log.warning, "%s", warning)  # once the file that it names is there
            self._on_disk(self._writer.note, warning=warning)
        steps = self._state.steps
        alarm = "".join(f"{seen.headline}\n" for seen in self._state.failures[:1])
        details = f"{odd.traceback}{alarm}All stacks are in {path}"
        return replace(odd, step=steps and steps.last, traceback=details)

    async def _ask_all(self, order: Dump | Clear, timeout_s: float) -> set[Member]:
        """Send an order and await the answers. Returns the supervisors that are there, yet gave none."""
        self._awaited = set(self._server.members) - self._gone
        self._answer = Dumped if isinstance(order, Dump) else Cleared
        self._server.broadcast(order)
        asked = time.monotonic()
        # The job's deadline may become known meanwhile.
        while self._awaited and time.monotonic() - asked < min(
            timeout_s, max(_LEAST_WAIT_S, self._state.job_deadline - asked)
        ):
            await self._hear_one(HEARTBEAT_S / 4)
        return self._awaited

    async def _hear_one(self, timeout_s: float) -> None:
        event = await self._server.next_event(timeout_s)
        if event is not None:
            self._hear(*event)

    def _hear(self, member: Member, message: ToLeader | None) -> None:
        state, host = self._state, member.hello.host
        if isinstance(message, OfAttempt) and message.attempt != self._id:
            return
        signals_before = set(state.signals)
        if message is None or isinstance(message, self._answer):
            self._awaited.discard(member)
        match message:
            case None:
                self._gone.add(member)
                state.lose(host, why_lost(member.channel))
            case Heartbeat():
                self._beats[member] = message
                state.steps = message.steps or state.steps
                state.usages[member.hello.node_rank, member.hello.local_id] = message.usage
            case Stack():
                self._stacks.append(message)
            case Cleared(is_clean=False):
                state.lose(host, "has processes that SIGKILL does not end")
            case Notice(number):
                if number == signal.SIGINT and number in signals_before:
                    self._end_within(0)
                    state.job_deadline = time.monotonic()
                state.signalled(number, host)
            case FromRank(report=Reached() as reached):
                if state.cause is None:  # or a stop would hide the crash. A restart tells the rung again
                    self._decisions.append(tasks.spawn(self._judge(reached)))
            case FromRank(rank=rank, report=report, step=step):
                known = len(state.warnings)
                state.hear(rank, host, report, step)
                for text in state.warnings[known:]:
                    self._on_disk(self._writer.warn, text)
        # The same signal again may have another cause: scancel during a GraceTime, for one.
        is_repeated = isinstance(message, Notice) and member.hello.node_rank == member.hello.local_id == 0
        if state.signals.keys() != signals_before or is_repeated:
            # Have the ranks save at once, and meanwhile ask how long they have.
            self._server.broadcast(AskToStop(attempt=self._id))
            self._inquiries.append(tasks.spawn(self._plan_stop(time.monotonic())))

    async def _plan_stop(self, signalled_at: float) -> None:
        """Ask SLURM why the signal came and when the job ends, and set the deadline by that."""
        view = await asyncio.to_thread(self._context.job.view)
        signals = self._state.signals.keys()
        is_warning = view.phase in ("running", "unknown") and (view.cause or signals == {signal.SIGUSR2})
        if view.deadline is not None:
            seconds = view.deadline - time.time() - _BEFORE_DEADLINE_S
        else:
            notice_s = view.kill_wait_s or self._context.batch.policy.signal_delay_s
            seconds = signalled_at + notice_s - time.monotonic() - _BEFORE_DEADLINE_S
        if self._state.has_notice and not self._context.job.is_foreground:
            self._state.job_deadline = min(self._state.job_deadline, time.monotonic() + seconds)
        if not is_warning and not self._state.is_listening:
            seconds = 0  # it can neither save nor finish
        self._end_within(seconds)
        self._announced_end = view.cause or ("preemption" if view.phase == "requeued" else None)
        self._noted = -math.inf
        if seconds > 0 and not self._has_announced:
            self._has_announced = True
            names = " and ".join(signal.Signals(number).name for number in signals)
            within = (
                f" within {seconds:.0f} s"
                if view.deadline or view.kill_wait_s or view.phase == "running"
                else ""
            )
            again = "; Ctrl-C again ends it now" if signal.SIGINT in signals else ""
            log.info("%s: asking the run to stop at a step boundary%s%s", names, within, again)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)


def _write_stacks(path: Path, report: str) -> None:
    with contextlib.suppress(OSError):
        files.write_bytes(path, report.encode(errors="replace"))
