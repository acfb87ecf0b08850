"""How a job's supervisors find their leader: it opens a free port and leaves a note in the run's record."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from dataclasses import dataclass

from msgspec import Struct

from dist_runtime.errors import StartupError
from dist_runtime.node.channel import MAX_LINE, Channel
from dist_runtime.node.messages import FromLeader, Hello, ToLeader, Welcome
from dist_runtime.node.post import Post
from dist_runtime.record import files
from dist_runtime.system import network

log = logging.getLogger(__name__)

_HANDSHAKE_S = 10
_CONNECT_S = 3
_COMPLAIN_AFTER_S = 10
_CURE = "Look in the job's logs for why; if it is merely slow, raise hydra.launcher.rendezvous_timeout_s."


class _Note(Struct, frozen=True):
    host: str
    addresses: list[str]
    port: int
    token: str


@dataclass(frozen=True, eq=False)
class Member:
    hello: Hello
    channel: Channel[ToLeader]


class Lobby:
    """The leader's side. Only those who could read the note get in."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._token = secrets.token_hex(16)
        self._full = asyncio.Event()
        self._seats: dict[tuple[int, int], Member] = {}

    @property
    def members(self) -> list[Member]:
        return [self._seats[seat] for seat in sorted(self._seats)]

    async def gather(self) -> None:
        policy, is_alone = self._post.batch.policy, self._post.batch.layout.nodes == 1
        addresses = network.own_addresses(policy.network_interface) if not is_alone else [network.LOOPBACK]
        listener = network.listen(network.LOOPBACK if is_alone else None)
        note = _Note(socket.gethostname(), addresses, listener.getsockname()[1], self._token)
        server = await asyncio.start_server(
            self._admit, sock=listener, limit=MAX_LINE, backlog=socket.SOMAXCONN
        )
        path = self._post.record.meeting_file(self._post.job.task.life)
        # srun may end the job before the timeout does, and the log should name the node even then.
        complaint = asyncio.get_running_loop().call_later(
            _COMPLAIN_AFTER_S, lambda: log.warning("Still waiting for %s", self._missing())
        )
        try:
            files.write(path, note, mode=0o600)
            await asyncio.wait_for(self._full.wait(), policy.rendezvous_timeout_s)
        except asyncio.TimeoutError:
            waited = f"waited {policy.rendezvous_timeout_s} s for {self._missing()}, which never arrived"
            raise StartupError(f"{waited}. {_CURE}") from None
        finally:
            complaint.cancel()
            server.close()
            path.unlink(missing_ok=True)

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel[ToLeader](reader, writer, ToLeader)
        hello = None
        with contextlib.suppress(asyncio.TimeoutError):
            hello = await asyncio.wait_for(channel.receive(), _HANDSHAKE_S)
        if not isinstance(hello, Hello) or not secrets.compare_digest(ascii(hello.token), ascii(self._token)):
            channel.close()
            return
        channel.send(Welcome())
        self._seats[hello.node_rank, hello.local_id] = Member(hello, channel)
        if len(self._seats) == self._post.batch.layout.tasks:
            self._full.set()

    def _missing(self) -> str:
        tasks = range(self._post.batch.layout.tasks_per_node)
        names = enumerate(self._post.job.task.node_names)
        return ", ".join(
            name for node, name in names if any((node, task) not in self._seats for task in tasks)
        )


async def join(post: Post) -> Channel[FromLeader]:
    """A supervisor's side: a channel to the leader."""
    task = post.job.task
    started = time.monotonic()
    note, has_complained = None, False
    # A little longer than the leader, whose account is the better one.
    while (waited := time.monotonic() - started) < post.batch.policy.rendezvous_timeout_s + 5:
        if note := files.read_if_present(post.record.meeting_file(task.life), _Note):
            hello = Hello(note.token, task.node_rank, task.local_id, socket.gethostname())
            for address in network.addresses_to_try(note.host, note.addresses):
                if channel := await _knock(address, note.port, hello):
                    return channel
        if waited > _COMPLAIN_AFTER_S and not has_complained:
            log.warning("Still waiting for %s", task.node_names[0])
            has_complained = True
        await asyncio.sleep(min(1, 0.01 + waited / 20))
    if note:
        raise StartupError(
            f"cannot reach {note.host} at port {note.port} of {note.addresses}. "
            "Set hydra.launcher.network_interface to an interface that connects the nodes."
        )
    raise StartupError(f"waited {waited:.0f} s for {task.node_names[0]}, which never arrived. {_CURE}")


async def _knock(address: str, port: int, hello: Hello) -> Channel[FromLeader] | None:
    with contextlib.suppress(OSError, asyncio.TimeoutError), contextlib.ExitStack() as unless_welcome:
        streams = await asyncio.wait_for(asyncio.open_connection(address, port, limit=MAX_LINE), _CONNECT_S)
        channel = Channel[FromLeader](*streams, FromLeader)
        unless_welcome.callback(channel.close)
        channel.send(hello)
        if await asyncio.wait_for(channel.receive(), _HANDSHAKE_S) == Welcome():
            unless_welcome.pop_all()
            return channel
    return None
