"""The memory for a slot's snapshots. The supervisor only keeps it open while ranks come and go."""

import asyncio
import os

from dist_runtime.protocol.node_messages import Start
from dist_runtime.system import memory

_FOR_A_RESTART_S = 60


class SnapshotMemory:
    """Two files in memory for each rank, which last from one attempt of a run to its next."""

    def __init__(self) -> None:
        self._fds: dict[int, list[int]] = {}
        self._next: tuple[int, int] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def begin(self, start: Start) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        if (start.attempt.run, start.attempt.number) != self._next or not start.takes_snapshots:
            self.free()
        self._next = start.attempt.run, start.attempt.number + 1

    def fds(self, rank: int) -> list[int]:
        if rank not in self._fds:
            self._fds[rank] = [memory.nameless_file(), memory.nameless_file()]
        return self._fds[rank]

    def end(self) -> None:
        """Note that the ranks are gone. In a slot that stays empty, nothing else would free it."""
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(_FOR_A_RESTART_S, self.free)

    def free(self) -> None:
        while self._fds:
            for fd in self._fds.popitem()[1]:
                os.close(fd)
