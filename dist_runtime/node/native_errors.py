"""What C++ code printed as it aborted a rank.

NCCL's watchdog ends the process when it is the first to see an error, and the text is then only in stderr.
"""

import asyncio
import contextlib
import os
import re
import stat
from pathlib import Path

TAIL_BYTES = 256 * 2**10  # room for the C++ stacks that follow the message
_MAX_MESSAGE = 2_000
# libstdc++ on an uncaught exception, torch's fatal log lines, and ROCm's runtime.
_START = re.compile(r"  what\(\):  |\[F\d* [^\]]*\] |(?=Memory access fault by GPU|HW Exception by GPU)")
_END = re.compile(r"\nException raised from |\nframe #0|\n\n")
_GROUP_PREFIX = re.compile(r"\[(PG|Rank) [^\]]*\] ")
_WATCHDOG = re.compile(r"(Process group|NCCL) watchdog thread terminated with exception: ")


def last_error(stderr: bytes) -> str:
    """The last fatal message in this text, without its C++ stack. Empty if there is none."""
    *before, message = _START.split(stderr.decode(errors="replace"))
    if not before:
        return ""
    message = _GROUP_PREFIX.sub("", _END.split(message)[0])
    return _WATCHDOG.sub("NCCL's watchdog saw ", message).strip()[:_MAX_MESSAGE]


def own_stderr_file() -> Path | None:
    """A path to our stderr, or None if that is a terminal or a pipe, which cannot be read back."""
    return Path("/proc/self/fd/2") if stat.S_ISREG(os.fstat(2).st_mode) else None


class Relay:
    """A pipe that leads to our own stderr, and remembers the end of what went through it."""

    def __init__(self) -> None:
        self._reading, self.fd = os.pipe()
        self._tail = b""
        os.set_blocking(self._reading, False)
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._reading, self._pass_on)

    def tail(self) -> bytes:
        self._pass_on()
        return self._tail

    def close(self) -> None:
        self._pass_on()
        self._loop.remove_reader(self._reading)
        os.close(self._reading)
        os.close(self.fd)

    def _pass_on(self) -> None:
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
            data = os.read(self._reading, 2**20)  # all that a pipe can hold
            self._tail = (self._tail + data)[-TAIL_BYTES:]
            stderr.write(data)
