"""Where a rank's stdout and stderr go."""

import io
import os
import stat
import sys
from typing import Any, TextIO

from dist_runtime.protocol.rank_messages import Assignment
from dist_runtime.record import folder
from dist_runtime.system import disk


def set_up(assignment: Assignment, relay_fd: int | None) -> None:
    """Send the streams to the rank's own log, if it has one. This catches C code too.

    With `relay_fd`, what C code writes to stderr goes through the supervisor. Python keeps the terminal
    itself, for progress bars and for the order of its output.
    """
    path = folder.rank_log(assignment.output_dir, assignment.rank)
    path.parent.mkdir(parents=True, exist_ok=True)  # NCCL's flight recorder writes there too
    if assignment.has_own_log:
        with open(os.devnull) as nothing, path.open("a") as log:
            for source, target in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), target)
    if _is_file(1):
        sys.stdout = _like(sys.stdout, 1)
    if relay_fd is not None:
        sys.stderr = _like(sys.stderr, os.dup(2))
        os.dup2(relay_fd, 2)
    elif _is_file(2):
        sys.stderr = _like(sys.stderr, 2)


class _Log(io.FileIO):
    """Drops what the disk refuses, so that a `print` does not end the run."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if not disk.is_trouble(error):
                raise
            return len(data)


def _like(stream: TextIO, fd: int) -> TextIO:
    like = io.TextIOWrapper(_Log(fd, "w", closefd=False), stream.encoding, stream.errors, write_through=True)
    like.mode = "w"  # type: ignore[misc]
    return like


def _is_file(fd: int) -> bool:
    return stat.S_ISREG(os.fstat(fd).st_mode)
