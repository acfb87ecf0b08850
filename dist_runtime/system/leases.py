"""Folders on a node's own disk that last for as long as some process holds them.

A hold is a shared `flock`, which the kernel lets go however its holder ends. So any process can tell a folder
that is in use from one that a killed job has left.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

from dist_runtime.system import memory


def folder_for(base: Path, job: str) -> Path:
    """The folder that a job's processes on this node share."""
    return base / f"{_prefix()}{job}"


@contextlib.contextmanager
def locked(folder: Path, how: int) -> Iterator[None]:
    """Hold a `flock` on a folder. Raises FileNotFoundError if it is removed meanwhile."""
    fd, pid = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW), os.getpid()
    try:
        if os.fstat(fd).st_uid != os.geteuid():
            raise PermissionError(f"{folder} belongs to another user. Choose another directory.")
        fcntl.flock(fd, how)
        if not os.path.samestat(os.fstat(fd), os.lstat(folder)):
            raise FileNotFoundError(folder)
        yield
    finally:
        if os.getpid() == pid:  # forked children share the lock, and neither keep it nor end it
            fcntl.flock(fd, fcntl.LOCK_UN)
        os.close(fd)


class Holds:
    """The folders that this process holds."""

    def __init__(self) -> None:
        self._folders: set[Path] = set()
        self._locks = contextlib.ExitStack()

    def take(self, folder: Path) -> None:
        while folder not in self._folders:
            folder.mkdir(0o700, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                self._locks.enter_context(locked(folder, fcntl.LOCK_SH))
                self._folders.add(folder)

    def release(self) -> None:
        """Let go of all folders, and remove those that nobody else holds."""
        self._locks.close()
        while self._folders:
            remove_unheld(self._folders.pop().parent)


def remove_unheld(base: Path) -> None:
    """Remove the user's folders in `base` that no process holds."""
    for folder in _folders_in(base):
        with contextlib.suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            # Renamed first, so that one which is half removed never passes for a whole one.
            shutil.rmtree(folder.rename(folder_for(base, uuid.uuid4().hex)), ignore_errors=True)


def await_removals(base: Path) -> None:
    """Wait until the folders that others are removing are gone."""
    for folder in _folders_in(base):
        with contextlib.suppress(OSError), locked(folder, fcntl.LOCK_SH):
            pass
    remove_unheld(base)  # a last holder that let go just then has taken us for another


class Register:
    """The folders that a task's ranks have made, in memory that they share with those who outlive them."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = memory.shared_file() if fd is None else fd

    def add(self, folder: Path) -> None:
        if folder not in self.folders():
            os.write(self.fd, os.fsencode(folder) + b"\0")

    def folders(self) -> set[Path]:
        names = os.pread(self.fd, os.fstat(self.fd).st_size, 0).split(b"\0")[:-1]
        return {Path(os.fsdecode(name)) for name in names}

    def remove_unheld(self) -> None:
        for base in {folder.parent for folder in self.folders()}:
            remove_unheld(base)


def _folders_in(base: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return [base / name for name in os.listdir(base) if name.startswith(_prefix())]
    return []


def _prefix() -> str:
    # With the host, in case the disk is not the node's own after all. Short, for the sockets below it.
    return f"dist-{zlib.crc32(os.fsencode(f'{os.geteuid()}@{socket.gethostname()}')):08x}-"
