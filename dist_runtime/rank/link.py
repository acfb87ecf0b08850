"""A rank's line to its supervisor. Under `python`, `torchrun` and `srun` there is none."""

import contextlib
import os
import select
import socket
import threading
from collections.abc import Callable

from dist_runtime.protocol.rank_messages import Assignment, Report, Saved
from dist_runtime.system import files, leases, processes


class Link:
    """Receives a rank's assignment and the order to stop, and sends its reports."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._pid = os.getpid()
        self._socket = socket.socket(fileno=fd)
        fds = socket.recv_fds(self._socket, 1, 6)[1]
        if not fds:  # the attempt was cleared before this rank came to be
            os._exit(0)
        for shared_fd in fds:
            os.set_inheritable(shared_fd, False)
        self.register, self.probe_fds = leases.Register(fds[0]), fds[1:3]
        self.snapshot_fds, self.relay_fd = fds[3:5], fds[5] if len(fds) > 5 else None
        self._unread = b""
        self._listener: threading.Thread | None = None
        self.stopped_at: Saved | None = None  # set once should_stop() has said yes
        self._sending = threading.RLock()  # re-entered by the SIGTERM handler
        self.assignment = files.decode(self._read_line(), Assignment)

    @property
    def is_ours(self) -> bool:
        """Whether this is the rank itself, and not a process that it forked."""
        return os.getpid() == self._pid

    def send(self, report: Report) -> None:
        if self.is_ours:
            with self._sending, contextlib.suppress(OSError):
                self._socket.sendall(files.encode(report) + b"\n")

    def on_stop(self, callback: Callable[[], None]) -> None:
        """Call back from a thread once a Stop has come. If one is waiting already, call back now."""
        if self._listener is None and (self._unread or select.select([self._socket], [], [], 0)[0]):
            callback()
            return

        def wait() -> None:
            if self._read_line():
                callback()

        if self._listener is None:
            self._listener = processes.start_thread(wait, "dist-runtime-link")

    def _read_line(self) -> bytes:
        # Not a buffered file: a daemon thread that holds its lock aborts the interpreter's exit.
        with contextlib.suppress(ConnectionError):
            while b"\n" not in self._unread and (data := self._socket.recv(65536)):
                self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line


_link: Link | None = None


def open_link(fd: int) -> Link:
    """Make this process's link, from the descriptor that the fork server gave it."""
    global _link
    _link = Link(fd)
    return _link


def current() -> Link | None:
    """This rank's link, or None if it has no supervisor."""
    return _link if _link is not None and _link.is_ours else None
