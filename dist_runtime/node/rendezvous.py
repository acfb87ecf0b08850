"""How a job's supervisors find their leader: it opens a free port, and writes its address to the record."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dist_runtime.errors import StartupError
from dist_runtime.node import tasks
from dist_runtime.node.context import JobContext
from dist_runtime.protocol import endpoint
from dist_runtime.protocol.channel import MAX_LINE, Channel
from dist_runtime.protocol.node_messages import VERSION, Alive, FromLeader, Heartbeat, Hello, ToLeader
from dist_runtime.record.status import Failure
from dist_runtime.system import backoff, disk, network

log = logging.getLogger(__name__)

SILENCE_S = 30
# Longer, so that a leader which lives has closed the attempt before a member that it lost offers to.
LEADERS_SILENCE_S = SILENCE_S + 10

_HANDSHAKE_S = 10
_CONNECT_S = 3
_COMPLAIN_AFTER_S = 10
_NEVER_ARRIVED = (
    "never arrived. Look in the job's logs for why; "
    "if it is merely slow, raise hydra.launcher.rendezvous_timeout_s."
)


@dataclass(frozen=True, eq=False)
class Member:
    """A supervisor that the leader has admitted."""

    hello: Hello
    channel: Channel[ToLeader]


def never_arrived(host: str) -> Failure:
    """The failure of a node whose supervisor did not connect."""
    return Failure(host, _NEVER_ARRIVED, "lost")


def why_lost(channel: Channel[Any]) -> str:
    """Why a connection ended, in words that follow the peer's name."""
    return channel.error or "was lost: its node died, or it was killed"


class ControlServer:
    """The leader's connections to all supervisors. It admits only those who could read its token."""

    def __init__(self, context: JobContext) -> None:
        self.context = context
        self._token = secrets.token_hex(16)
        self._full = asyncio.Event()
        self._members: dict[tuple[int, int], Member] = {}
        self._listeners: dict[tuple[int, int], asyncio.Future[None]] = {}
        self._events: deque[tuple[Member, ToLeader | None]] = deque()
        self._has_events = asyncio.Event()
        self._other_version: Hello | None = None

    @property
    def members(self) -> list[Member]:
        return [self._members[place] for place in sorted(self._members)]

    def broadcast(self, message: FromLeader) -> None:
        for member in self._members.values():
            member.channel.send(message)

    def discard(self, message: ToLeader) -> None:
        """Forget any such message that has not been taken yet."""
        self._events = deque(event for event in self._events if event[1] != message)

    async def next_event(self, timeout_s: float) -> tuple[Member, ToLeader | None] | None:
        """A member's message, or its None once it is gone. None if the time runs out first."""
        if not self._events:
            self._has_events.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._has_events.wait(), timeout_s)
        return self._events.popleft() if self._events else None

    async def gather(self, note_absent: Callable[[list[str]], None]) -> list[Failure]:
        """Wait until every supervisor has connected. Returns a failure for each node that never arrived.

        Raises:
            StartupError: The port cannot be opened, or a supervisor is of another version.
        """
        if not self._full.is_set():
            await self._admit_all(note_absent)
        if self._other_version is not None:
            raise StartupError(
                f"{self._other_version.host} runs another version of hydra-dist-launcher. Give all nodes the "
                "same environment. If it was upgraded as the job started, use `dist-sweep resume`."
            )
        return [never_arrived(name) for name in self._missing()]

    async def _admit_all(self, note_absent: Callable[[list[str]], None]) -> None:
        policy, is_alone = self.context.batch.policy, self.context.batch.layout.nodes == 1
        addresses = [network.LOOPBACK]
        if not is_alone:
            addresses = await asyncio.to_thread(network.own_addresses, policy.network_interface)
        listener = network.listen(network.LOOPBACK if is_alone else None)
        own = endpoint.Endpoint(addresses, listener.getsockname()[1], self._token)
        server = await asyncio.start_server(
            self._admit, sock=listener, limit=MAX_LINE, backlog=network.BACKLOG
        )
        path = self.context.meeting_file
        try:
            await asyncio.to_thread(disk.insist, lambda: own.publish(path))
            if not await self._fills_within(min(_COMPLAIN_AFTER_S, policy.rendezvous_timeout_s)):
                # srun may end the job before the timeout does, and the record should name the node even then.
                log.warning("Still waiting for %s", ", ".join(self._missing()))
                await asyncio.to_thread(note_absent, self._missing())
                await self._fills_within(policy.rendezvous_timeout_s - _COMPLAIN_AFTER_S)
                await asyncio.to_thread(note_absent, self._missing())
        finally:
            server.close()
            with contextlib.suppress(OSError):
                await asyncio.to_thread(path.unlink)

    async def _fills_within(self, seconds: float) -> bool:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._full.wait(), seconds)
        return self._full.is_set()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel[ToLeader](reader, writer, ToLeader)
        hello = await channel.receive_within(_HANDSHAKE_S)
        if not isinstance(hello, Hello) or not self._is_ours(hello) or self._full.is_set():
            channel.close()
            return
        if hello.version != VERSION:
            self._other_version = hello
        channel.send(Alive())
        place = hello.node_rank, hello.local_id
        self._members[place] = Member(hello, channel)
        self._listeners[place] = tasks.spawn(self._listen(self._members[place]))
        if len(self._members) == self.context.batch.layout.tasks:
            self._full.set()

    def _is_ours(self, hello: Hello) -> bool:
        return secrets.compare_digest(ascii(hello.token), ascii(self._token))

    async def _listen(self, member: Member) -> None:
        while True:
            message = await member.channel.receive_within(SILENCE_S)
            if isinstance(message, Heartbeat):
                member.channel.send(Alive())
                # Nobody takes the events of an empty slot.
                if (
                    self._events
                    and self._events[-1][0] is member
                    and isinstance(self._events[-1][1], Heartbeat)
                ):
                    self._events.pop()
            self._events.append((member, message))
            self._has_events.set()
            if message is None:
                return

    def _missing(self) -> list[str]:
        local_ids = range(self.context.batch.layout.tasks_per_node)
        names = enumerate(self.context.job.task.node_names)
        return [name for node, name in names if any((node, each) not in self._members for each in local_ids)]


async def join(context: JobContext) -> Channel[FromLeader]:
    """Connect a supervisor to its leader. A StartupError says what is wrong with the leader."""
    task = context.job.task
    started = time.monotonic()
    leader, has_complained = None, False
    # A little longer than the leader, whose account is the better one.
    while (waited := time.monotonic() - started) < context.batch.policy.rendezvous_timeout_s + 5:
        if leader := await asyncio.to_thread(endpoint.look_up, context.meeting_file):
            hello = Hello(leader.token, task.node_rank, task.local_id, task.node_name, VERSION)
            for address in leader.addresses_to_try():
                if channel := await _connect(address, leader.port, hello):
                    return channel
        if waited > _COMPLAIN_AFTER_S and not has_complained:
            log.warning("Still waiting for %s", task.node_names[0])
            has_complained = True
        await asyncio.sleep(backoff.pause_s(waited))
    if leader:
        raise StartupError(
            f"cannot be reached from {task.node_name} at port {leader.port} of {leader.addresses}. "
            "Set hydra.launcher.network_interface to an interface that connects the nodes."
        )
    raise StartupError(_NEVER_ARRIVED)


async def _connect(address: str, port: int, hello: Hello) -> Channel[FromLeader] | None:
    with contextlib.suppress(OSError, asyncio.TimeoutError), contextlib.ExitStack() as unless_welcome:
        streams = await asyncio.wait_for(asyncio.open_connection(address, port, limit=MAX_LINE), _CONNECT_S)
        channel = Channel[FromLeader](*streams, FromLeader)
        unless_welcome.callback(channel.close)
        channel.send(hello)
        if await channel.receive_within(SILENCE_S) == Alive():
            unless_welcome.pop_all()
            return channel
    return None
