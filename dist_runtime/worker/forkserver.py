"""The fork server: imports torch once and forks each rank, and is the parent of all that a run starts.

It takes one-byte commands from its supervisor. FORK comes with the new rank's end of its link. When the
supervisor is gone, however it went, the fork server ends everything below itself.
"""

import contextlib
import os
import select
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from dist_runtime.errors import StartupError
from dist_runtime.protocol.channel import CUT_SHORT
from dist_runtime.protocol.node_messages import CHECK_GPUS, CLEAR, FORK, ForkServerConfig
from dist_runtime.protocol.rank_messages import Exited, Failed, Report
from dist_runtime.record.status import Failure
from dist_runtime.system import files, leases, numa, processes
from dist_runtime.worker import fast_exit, gpu_check, preload, slot_servers
from dist_runtime.worker import main as rank_main


def main() -> NoReturn:
    """Preload, check the GPUs and serve the supervisor. A forked rank goes on from here."""
    config = files.decode(os.fsencode(sys.argv[1]), ForkServerConfig)
    processes.adopt_orphans()
    if config.preload is not None:
        preload.import_torch(config.import_root, config.code)
    if config.slots.count > 1:
        config, problem = slot_servers.serve(config, _preload_modules)
    else:
        problem = _preload_modules(config)
    with socket.socket(fileno=config.control_fd) as control:
        link_fd = _ForkServer(control, config, problem).serve()
    os.close(config.register_fd)
    processes.signal_on_parent_death(signal.SIGKILL)
    if config.preload is not None:
        _be_rank(link_fd)
    os.set_inheritable(link_fd, True)
    _become(rank_main.__name__, str(link_fd))


def _be_rank(link_fd: int) -> NoReturn:
    fast_exit.leave_libraries_standing()
    end = fast_exit.QuickEnd()
    try:
        rank_main.run(link_fd)
    except SystemExit as leaving:
        end.status = leaving.code if isinstance(leaving.code, int) else None
        raise


def _become(module: str, argument: str) -> NoReturn:
    flags = sys.orig_argv[: sys.orig_argv.index("-c")]
    os.execv(sys.executable, [*flags, *processes.entry_arguments(module), argument])


def _preload_modules(config: ForkServerConfig) -> Failure | None:
    if config.preload is None:
        return None
    environment = dict(os.environ)
    try:
        preload.import_modules(config.preload, config.import_root)
    except StartupError as error:
        return Failure(socket.gethostname(), str(error), "setup")
    except preload.Unsafe as unsafe:
        print(unsafe, file=sys.stderr)
        os.environ.clear()
        os.environ.update(environment)
        rest = [name for name in config.preload if name != unsafe.module]
        _become(__name__, files.encode(replace(config, preload=rest)).decode())
    return None


class _ForkServer:
    def __init__(self, control: socket.socket, config: ForkServerConfig, problem: Failure | None) -> None:
        self._control, self._config, self._problem = control, config, problem
        self._links: dict[int, socket.socket] = {}
        self._cpus: list[frozenset[int]] = []  # for each rank, if they are to be bound
        self._forks = 0  # in this attempt; the supervisor asks for the ranks in order
        self._scratch = leases.Holds()
        self._check_gpus()

    def serve(self) -> int:
        """Obey the supervisor. It returns only in a new rank, with that rank's link."""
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
        if command == CHECK_GPUS:
            self._check_gpus()
            return None
        if command != CLEAR:  # first as well, since SLURM kills what a dead supervisor leaves
            shutil.rmtree(self._config.scratch_dir, ignore_errors=True)
        self._forks = 0
        is_clean = processes.kill_descendants(processes.SLOWEST_DEATH_S)
        self._reap()
        self._scratch.release()
        if command != CLEAR:
            leases.Register(self._config.register_fd).remove_unheld()
        # Given no answer, the supervisor makes a new fork server, which looks at the GPUs again.
        if command != CLEAR or self._problem or not is_clean:
            os._exit(0)
        with contextlib.suppress(OSError):
            self._control.send(CLEAR)
        return None

    def _check_gpus(self) -> None:
        if self._problem:
            return
        config = self._config
        finding = gpu_check.check(
            config.layout, config.local_ranks, gpu_check.timeout_s(config.rendezvous_timeout_s)
        )
        self._problem = finding.problem
        if config.binds_cpus:
            allowed = frozenset(os.sched_getaffinity(0))
            self._cpus = numa.bindings(allowed, [frozenset(cpus) for cpus in finding.near_cpus])

    def _fork(self, link: socket.socket) -> socket.socket | None:
        # Only now: a fork server that is still importing could not remove it if its supervisor were killed.
        if not self._forks:
            scratch = Path(self._config.scratch_dir)
            leases.remove_unheld(scratch.parent)  # of jobs whose processes were all killed at once
            self._scratch.take(scratch)
        if self._problem:
            _say_last(link, Failed(self._problem))
        elif pid := os.fork():
            self._links[pid] = link
            self._forks += 1
        else:
            if self._cpus:  # now, while it has one thread and has touched no memory
                os.sched_setaffinity(0, self._cpus[self._forks])
            return link
        return None

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if link := self._links.pop(ended[0], None):
                    _say_last(link, Exited(os.waitstatus_to_exitcode(ended[1])))


def _say_last(link: socket.socket, report: Report) -> None:
    with link, contextlib.suppress(OSError):
        link.sendall(CUT_SHORT + files.encode(report) + b"\n")
