"""The leader: one per job, inside the first supervisor. It conducts each attempt from start to verdict."""

import asyncio
import logging
import math
import signal
import socket
import time

from dist_runtime.errors import StartupError
from dist_runtime.node import ledger
from dist_runtime.node.meeting import Lobby, Member
from dist_runtime.node.messages import Clear, Cleared, FromRank, Leave, Notice, Start, ToLeader
from dist_runtime.node.post import Post
from dist_runtime.node.tally import Tally
from dist_runtime.rank.messages import Saved, Stop
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.interface import JobView
from dist_runtime.system import network

log = logging.getLogger(__name__)

_AFTER_FAILURE_S = 5  # for the failed rank to exit, or for the cause of an echo to arrive
_CLEAR_S = 20
_BEFORE_DEADLINE_S = 4  # to end the ranks, write the record and requeue

Events = asyncio.Queue[tuple[Member, ToLeader | None] | JobView]


async def lead(post: Post) -> int:
    """Returns the job's exit status, once every supervisor has been told it."""
    lobby = Lobby(post)
    events: Events = asyncio.Queue()
    try:
        await lobby.gather()
        listeners = [asyncio.create_task(_listen(member, events)) for member in lobby.members]
        while (status := await _Attempt(post, lobby.members, events).conduct()) is None:
            pass
        for listener in listeners:
            listener.cancel()
    except StartupError as error:
        tally = Tally(post.batch.layout.world_size, failures=[Failure(socket.gethostname(), str(error))])
        status = ledger.close_attempt(post, ledger.open_attempt(post), tally) or 1
    for member in lobby.members:
        member.channel.send(Leave(status))
    return status


async def _listen(member: Member, events: Events) -> None:
    while (message := await member.channel.receive()) is not None:
        events.put_nowait((member, message))
    events.put_nowait((member, None))


class _Attempt:
    def __init__(self, post: Post, members: list[Member], events: Events) -> None:
        self._post, self._members, self._events = post, members, events
        ports = post.batch.policy.master_ports
        self._port = network.reserve_port(ports and range(ports[0], ports[1] + 1))
        self._status = ledger.open_attempt(post)
        self._tally = Tally(post.batch.layout.world_size)
        self._busy = set(members)
        self._deadline = math.inf
        self._inquiry: asyncio.Task[None] | None = None

    async def conduct(self) -> int | None:
        # The address at which the last node reached us works for all; a lone node gets loopback.
        address = self._members[-1].channel.own_address
        number = len(self._status.attempts) - 1
        self._broadcast(Start(number, self._status.first_job_id, address, self._port.number))
        while not self._tally.is_over and await self._handle_event(until=self._deadline):
            pass
        self._broadcast(Clear())
        deadline = time.monotonic() + _CLEAR_S
        while self._busy and await self._handle_event(until=deadline):
            pass
        # A dead node's peers see their collectives fail long before its connection to us times out.
        for member in self._busy:
            self._tally.lose(member.hello.host)
        self._port.release()
        if self._inquiry is not None:
            self._inquiry.cancel()
        return ledger.close_attempt(self._post, self._status, self._tally)

    async def _handle_event(self, until: float) -> bool:
        """False if the time ran out first."""
        try:
            timeout = None if until == math.inf else max(until - time.monotonic(), 0.001)
            event = await asyncio.wait_for(self._events.get(), timeout)
        except asyncio.TimeoutError:
            return False
        if isinstance(event, JobView):
            self._plan_stop(event)
        else:
            self._hear(*event)
        return True

    def _hear(self, member: Member, message: ToLeader | None) -> None:
        tally, host = self._tally, member.hello.host
        signals_before = set(tally.signals)
        match message:
            case None:
                tally.lose(host)
                self._busy.discard(member)
            case Cleared():
                self._busy.discard(member)
            case Notice(number):
                if number == signal.SIGINT and number in signals_before:
                    self._end_within(0)
                tally.signalled(number, host)
            case FromRank(rank, report):
                tally.hear(rank, host, report)
                if isinstance(report, Saved):
                    self._status = ledger.note_progress(self._post, self._status, report.step)
        if tally.failures:
            self._end_within(_AFTER_FAILURE_S)
        if tally.signals.keys() != signals_before:
            self._stop(is_first=not signals_before)

    def _stop(self, is_first: bool) -> None:
        """Have the ranks save at once, and meanwhile ask how long they have."""

        async def inquire() -> None:
            self._events.put_nowait(await asyncio.to_thread(self._post.job.view))

        if is_first:
            self._broadcast(Stop())
        self._inquiry = asyncio.create_task(inquire())

    def _plan_stop(self, view: JobView) -> None:
        signals = self._tally.signals.keys()
        is_warning = view.phase in ("running", "unknown") and (view.cause or signals == {signal.SIGUSR2})
        if not is_warning and not self._tally.is_listening:
            seconds = 0.0  # it can neither save nor finish
        elif view.deadline is not None:
            seconds = view.deadline - time.time() - _BEFORE_DEADLINE_S
        else:
            seconds = self._post.batch.policy.signal_delay_s - _BEFORE_DEADLINE_S
        self._end_within(seconds)
        if seconds > 0:
            names = " and ".join(signal.Signals(number).name for number in signals)
            again = "; Ctrl-C again ends it now" if signal.SIGINT in signals else ""
            log.info("%s: the run has %.0f s to stop at a step boundary%s", names, seconds, again)

    def _end_within(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _broadcast(self, message: object) -> None:
        for member in self._members:
            member.channel.send(message)
