"""JSON lines over a socket. Nothing that comes from one is ever unpickled."""

import asyncio
import socket
from typing import Any, Generic, TypeVar

from dist_runtime.record import files

T = TypeVar("T")

MAX_LINE = 2**20
_DEAD_AFTER_S = 60


class Channel(Generic[T]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer, self._incoming = reader, writer, incoming
        self.junk = b""  # the first of what was no message
        sock = writer.get_extra_info("socket")
        if sock.family != socket.AF_UNIX:
            _notice_dead_peer(sock)

    @property
    def own_address(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0]).removeprefix("::ffff:")

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(files.encode(message) + b"\n")

    async def receive(self) -> T | None:
        """The next message, or None once the peer is gone."""
        while True:
            try:
                line = await self._reader.readline()
            except (OSError, ValueError):
                return None
            if not line:
                return None
            try:
                message: T = files.decode(line, self._incoming)
            except ValueError:
                self.junk = (self.junk + line)[:4000]
            else:
                return message

    def close(self) -> None:
        self._writer.close()


def _notice_dead_peer(sock: socket.socket) -> None:
    """A node that loses power closes no connection."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_AFTER_S * 1000)
