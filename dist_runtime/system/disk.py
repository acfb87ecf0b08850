"""A shared file system's bad moments: stale handles and caches, and a disk that is full or unwritable."""

import errno
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import psutil

from dist_runtime.system import backoff

T = TypeVar("T")

PATIENCE_S = 180  # for a disk to take writes again. A file server's failover takes about half of that
CACHE_S = 65  # NFS believes for up to a minute that a file is missing, or as it was

_OF_READING = (errno.ESTALE, errno.EIO)
_OF_WRITING = (*_OF_READING, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EPERM, errno.EACCES)
_PAUSES_S = (0.01, 0.1, 0.5, 2)
_WITHOUT_SUCH_CACHES = {"btrfs", "ext3", "ext4", "overlay", "tmpfs", "xfs", "zfs"}


def is_trouble(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, is a disk's refusal to write."""
    if isinstance(error, OSError):
        return error.errno in _OF_WRITING
    return error is not None and is_trouble(error.__context__)


def reread(read: Callable[[], T]) -> T:
    """Call `read`, and again for a few seconds while it raises ESTALE or EIO."""
    for pause_s in _PAUSES_S:
        try:
            return read()
        except OSError as error:
            if error.errno not in _OF_READING:
                raise
        time.sleep(pause_s)
    return read()


def insist(write: Callable[[], T], timeout_s: float | None = None) -> T:
    """Call `write` until the disk takes it, by default for `PATIENCE_S`. Then its error is raised."""
    for _ in backoff.tries(PATIENCE_S if timeout_s is None else timeout_s):
        try:
            return write()
        except OSError as error:
            if not is_trouble(error):
                raise
    return write()


def probe(folder: Path) -> None:
    """Raise OSError unless a small file can be written in this folder."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-", buffering=0) as file:
        file.write(bytes(4096))
        os.fsync(file.fileno())


def may_show_stale_files(path: Path) -> bool:
    """Whether what another machine has written there may take `CACHE_S` to show."""
    real = path.resolve()
    above = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    nearest = max(reversed(above), key=lambda each: len(each.mountpoint), default=None)
    return nearest is None or nearest.fstype not in _WITHOUT_SUCH_CACHES
