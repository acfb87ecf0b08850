"""The template: imports torch once and forks each rank, and is the parent of all that a run starts.

It takes one-byte commands from its supervisor. FORK comes with the new rank's end of its link. When the
supervisor is gone, however it went, the template ends everything below itself.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
from typing import NoReturn

from dist_runtime.node.messages import CLEAR, FORK
from dist_runtime.rank import entry
from dist_runtime.rank.devices import why_no_gpu
from dist_runtime.rank.messages import Exited, Failed, Report
from dist_runtime.record import files
from dist_runtime.record.status import Failure
from dist_runtime.system import processes

# Optimizers import torch._dynamo on first use, which takes half as long again as torch.
_PRELOADED = (
    "torch",
    "torch._dynamo",
    "dist_runtime.rank.checkpoint.checkpointer",
    "dist_runtime.rank.config",
)


def main() -> NoReturn:
    control_fd, gpus_needed, preload = map(int, sys.argv[1:])
    processes.adopt_orphans()
    if preload:
        _preload()
    problem = _gpu_problem(gpus_needed) if gpus_needed else ""
    with socket.socket(fileno=control_fd) as control:
        link_fd = _Template(control, problem).serve()
    processes.signal_on_parent_death(signal.SIGKILL)
    if preload:
        entry.run(link_fd)
    os.set_inheritable(link_fd, True)
    flags = sys.orig_argv[: sys.orig_argv.index("-c")]
    os.execv(sys.executable, [*flags, *processes.entry_arguments(entry.__name__), str(link_fd)])


def _preload() -> None:
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection in a rank would touch these objects, and so copy their pages
    gc.enable()


def _gpu_problem(needed: int) -> str:
    """Asked of a throwaway child, because CUDA does not survive a fork."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            import torch

            found = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if found < needed:
                os.write(writing, (f"torch sees only {found}" if found else why_no_gpu()).encode())
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    why = f"a process that asked torch about them {processes.describe_exit(status)}" if status else answer
    cure = "Mend that, or set hydra.launcher.device=cpu to run on CPUs all the same."
    return why and f"has {needed} GPUs to use, but {why}. {cure}"


class _Template:
    def __init__(self, control: socket.socket, problem: str) -> None:
        self._control, self._problem = control, problem
        self._links: dict[int, socket.socket] = {}

    def serve(self) -> int:
        """Returns only in a new rank, with its link."""
        woken, wake = socket.socketpair()
        wake.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake.fileno())
        with woken, wake:
            link = None
            while link is None:
                ready = select.select([self._control, woken], [], [])[0]
                if woken in ready:
                    woken.recv(4096)
                    self._reap()
                if self._control in ready:
                    link = self._obey()
            signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for sibling in self._links.values():
            sibling.close()
        return link.detach()

    def _obey(self) -> socket.socket | None:
        try:
            command, fds, _, _ = socket.recv_fds(self._control, 1, 1)
        except OSError:
            command = b""
        if command == FORK:
            return self._fork(socket.socket(fileno=fds[0]))
        processes.kill_descendants()
        self._reap()
        if command != CLEAR:
            os._exit(0)
        with contextlib.suppress(OSError):
            self._control.send(CLEAR)
        return None

    def _fork(self, link: socket.socket) -> socket.socket | None:
        if self._problem:
            _say_last(link, Failed(Failure(host=socket.gethostname(), what=self._problem)))
        elif pid := os.fork():
            self._links[pid] = link
        else:
            return link
        return None

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if link := self._links.pop(ended[0], None):
                    _say_last(link, Exited(os.waitstatus_to_exitcode(ended[1])))


def _say_last(link: socket.socket, report: Report) -> None:
    # The first newline ends whatever line a killed rank left unfinished.
    with link, contextlib.suppress(OSError):
        link.sendall(b"\n" + files.encode(report) + b"\n")
