"""JSON lines over a socket. Nothing that comes from one is ever unpickled."""

import asyncio
from typing import Any, Generic, TypeVar

from dist_runtime.system import files

T = TypeVar("T")

MAX_LINE = 2**20
# Written after a killed sender's last bytes. It ends the line, and marks it as one that may be incomplete.
CUT_SHORT = b"\0\n"


class Channel(Generic[T]):
    """One end of a connection, which receives messages of the type `incoming`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any) -> None:
        self._reader, self._writer, self._incoming = reader, writer, incoming
        self.error = ""  # why we have given the peer up, in words that follow its name

    @property
    def own_address(self) -> str:
        return str(self._writer.get_extra_info("sockname")[0]).removeprefix("::ffff:")

    def send(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(files.encode(message) + b"\n")

    async def receive(self) -> T | None:
        """The next message, or None once the peer is gone or `error` is set."""
        try:
            while (line := await self._reader.readline()).endswith(CUT_SHORT):
                pass
            message: T | None = files.decode(line, self._incoming) if line.endswith(b"\n") else None
        except OSError:
            return None
        except ValueError as error:
            self.error = f"sent a message that cannot be decoded ({error})"
            return None
        return message

    async def receive_within(self, seconds: int) -> T | None:
        """`receive`, but also None if the peer is silent for this long.

        A node that loses power or its link closes no connection.
        """
        receiving = asyncio.create_task(self.receive())
        try:
            # Second by second, so that the time for which SLURM suspends the whole job counts as one.
            for _ in range(seconds):
                if (await asyncio.wait([receiving], timeout=1))[0]:
                    return receiving.result()
        finally:
            receiving.cancel()
        self.error = "fell silent: its node is dead, frozen or cut off from the network"
        return None

    def close(self) -> None:
        self._writer.close()
