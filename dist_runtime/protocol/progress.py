"""A few numbers in memory that a rank shares with its supervisor.

A step boundary costs no system call this way, and the supervisor can read them when the rank is stuck,
stopped or dead.
"""

import contextlib
import faulthandler
import mmap
import os
import signal
import sys
import threading
import time
from array import array
from collections.abc import Iterator

from dist_runtime.record.status import Steps, Usage

DUMP_MAIN_THREAD, DUMP_ALL_THREADS = signal.SIGRTMIN + 7, signal.SIGRTMIN + 8
SIZE = mmap.PAGESIZE

_PID, _BEATS, _BUSY, _FIRST_STEP, _STEP, _FIRST_NS, _LAST_NS, _SAVING_NS, _LAST_SAVING_NS, _SAVED_AT_BEAT = (
    range(10)
)
_STDERR_SIZE, _EXPECTED = 10, 11
_USAGE = slice(12, 16)
_UNKNOWN = -1


class ProgressCounters:
    """A rank's steps and saves so far. The rank writes them, and its supervisor reads them."""

    def __init__(self, fd: int = -1) -> None:
        self._cells = memoryview(mmap.mmap(fd, SIZE, mmap.MAP_PRIVATE if fd < 0 else mmap.MAP_SHARED)).cast(
            "q"
        )
        self._counting = threading.Lock()
        self._own_beats = 0  # reading the cell back would take a tenth of a boundary's time

    def beat(self, step: int | None) -> None:
        """Count a step boundary."""
        cells = self._cells
        cells[_STEP] = _UNKNOWN if step is None else step
        cells[_LAST_NS] = time.time_ns()
        if not self._own_beats:
            cells[_FIRST_STEP], cells[_FIRST_NS] = cells[_STEP], cells[_LAST_NS]
        cells[_BEATS] = self._own_beats = self._own_beats + 1

    def keep_alive(self) -> None:
        """Show that there is no hang, in work between two steps such as a batch of validation."""
        if self._own_beats:
            self._cells[_BEATS] = self._own_beats = self._own_beats + 1

    def resume_at(self, step: int) -> None:
        self._cells[_STEP] = step

    def expect(self, last_step: int) -> None:
        self._cells[_EXPECTED] = min(last_step, sys.maxsize)

    def note_usage(self, usage: Usage) -> None:
        most = usage.at_least(self.usage)  # the app may reset torch's peak
        self._cells[_USAGE] = array(
            "q", [most.memory_bytes, int(most.cpu_s * 1e6), most.gpu_bytes, most.gpu_size_bytes]
        )

    @property
    def usage(self) -> Usage:
        memory, cpu_us, gpu, gpu_size = self._cells[_USAGE]
        return Usage(memory, cpu_us / 1e6, gpu, gpu_size)

    def count_saving(self, seconds: float) -> None:
        """Add to the time for which saves have held up training."""
        cells = self._cells
        if cells[_SAVED_AT_BEAT] != cells[_BEATS]:
            cells[_SAVED_AT_BEAT], cells[_LAST_SAVING_NS] = cells[_BEATS], 0
        for cell in (_SAVING_NS, _LAST_SAVING_NS) if cells[_BEATS] else ():
            cells[cell] += int(seconds * 1e9)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Mark slow work of ours, which is no hang. Not for a wait on another rank, which may be one."""
        with self._counting:
            self._cells[_BUSY] += 1
        try:
            yield
        finally:
            with self._counting:
                self._cells[_BUSY] -= 1

    def answer_dumps(self, fd: int) -> None:
        """Have stacks written to `fd`: on a fatal signal, and when the supervisor asks."""
        faulthandler.enable(fd)
        faulthandler.register(DUMP_MAIN_THREAD, fd, all_threads=False)
        faulthandler.register(DUMP_ALL_THREADS, fd, all_threads=True)
        self._cells[_PID] = os.getpid()

    def note_stderr_size(self) -> None:
        """Note where this attempt's part of the rank's log begins."""
        self._cells[_STDERR_SIZE] = os.fstat(2).st_size

    @property
    def stderr_start(self) -> int:
        return self._cells[_STDERR_SIZE]

    @property
    def pid(self) -> int | None:
        """The rank's process id, from the moment that asking it for a dump is safe."""
        return self._cells[_PID] or None

    @property
    def beats(self) -> int:
        return self._cells[_BEATS]

    @property
    def is_busy(self) -> bool:
        return self._cells[_BUSY] > 0

    @property
    def step(self) -> int | None:
        return self._number(_STEP) if self.beats or self._cells[_STEP] else None

    @property
    def steps(self) -> Steps | None:
        if not self.beats:
            return None
        first_at, last_at, saving_s, last_s = (
            self._cells[cell] / 1e9 for cell in (_FIRST_NS, _LAST_NS, _SAVING_NS, _LAST_SAVING_NS)
        )
        since_s = last_s if self._cells[_SAVED_AT_BEAT] == self.beats else 0
        return Steps(
            self._number(_FIRST_STEP),
            self.step,
            first_at,
            last_at,
            saving_s - since_s,
            since_s,
            self._cells[_EXPECTED] or None,
        )

    def _number(self, cell: int) -> int | None:
        return None if self._cells[cell] == _UNKNOWN else self._cells[cell]


own = ProgressCounters()  # read by nobody, unless a supervisor hands this process another
