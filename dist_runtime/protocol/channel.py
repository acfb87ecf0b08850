"""JSON lines over a socket. Nothing that comes from one is ever unpickled."""

import asyncio
import contextlib
from typing import Any, Generic, TypeVar

from dist_runtime.system import files

T = TypeVar("T")

MAX_LINE = 2**20


class Channel(Generic[T]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer, self._incoming = reader, writer, incoming
        self.fell_silent = False

    @property
    def own_address(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0]).removeprefix("::ffff:")

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(files.encode(message) + b"\n")

    async def receive(self) -> T | None:
        """The next message, or None once the peer is gone."""
        with contextlib.suppress(OSError, ValueError):
            while line := await self._reader.readline():
                with contextlib.suppress(ValueError):
                    message: T = files.decode(line, self._incoming)
                    return message
        return None

    async def receive_within(self, seconds: int) -> T | None:
        """Also None if the peer is silent: a node that loses power or its link closes no connection."""
        receiving = asyncio.create_task(self.receive())
        try:
            # Second by second, so that the time for which SLURM suspends the whole job counts as one.
            for _ in range(seconds):
                if (await asyncio.wait([receiving], timeout=1))[0]:
                    return receiving.result()
        finally:
            receiving.cancel()
        self.fell_silent = True
        return None

    def close(self) -> None:
        self._writer.close()
