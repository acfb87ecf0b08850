"""Looking at one rank from outside, which needs nothing of its interpreter."""

import asyncio
import contextlib
import os
import signal

import psutil

from dist_runtime.protocol import progress
from dist_runtime.protocol.node_messages import Stack
from dist_runtime.system import memory, processes

_MAX_DUMP = 20_000
_ANSWER_S = 2
_HEAD_START_S = 0.5


class Probe:
    """Reads one rank's progress counters and stacks, through memory that the rank shares with us."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.fds = [memory.shared_file(progress.SIZE), memory.shared_file()]
        self.progress = progress.ProgressCounters(self.fds[0])
        self.has_exited = False

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._pid is not None and psutil.Process(self._pid).status() == psutil.STATUS_STOPPED
        return False

    def take_dump(self) -> str:
        """What the rank's faulthandler has written since the last call."""
        data = os.pread(self.fds[1], os.fstat(self.fds[1]).st_size, 0)
        os.ftruncate(self.fds[1], 0)
        if len(data) > _MAX_DUMP:  # the signal's name comes first, and the main thread last
            data = data[: _MAX_DUMP // 2] + b"\n...\n" + data[-_MAX_DUMP // 2 :]
        return data.decode(errors="replace").strip()

    async def stack(self, host: str, is_doomed: bool) -> Stack:
        """Have the rank dump its stacks, also if it is stopped or holds the GIL."""
        was_stopped = self.is_stopped
        self.take_dump()
        # Reading the stack of a thread that is running can crash the process, so a healthy one is spared.
        if self._pid is not None:
            processes.signal_main_thread(
                self._pid, progress.DUMP_ALL_THREADS if is_doomed else progress.DUMP_MAIN_THREAD
            )
        if was_stopped:
            await asyncio.sleep(_HEAD_START_S)  # once it runs, the ranks that wait for it move on
            self._signal(signal.SIGCONT)
        await self._await_dump()
        if was_stopped:
            self._signal(signal.SIGSTOP)
        return Stack(self.rank, host, self.take_dump(), self.progress.beats, was_stopped)

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)

    @property
    def _pid(self) -> int | None:
        return None if self.has_exited else self.progress.pid

    def _signal(self, number: int) -> None:
        if self._pid is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)

    async def _await_dump(self) -> None:
        size = 0
        for _ in range(_ANSWER_S * 10):
            await asyncio.sleep(0.1)
            before, size = size, os.fstat(self.fds[1]).st_size
            if size and size == before:
                return
