"""A fork server for each slot of a job, all forked from one import of torch.

Each has its slot's GPUs and CPUs, and is the parent of all that the slot's runs start. So it can end one run
without touching the others.
"""

import contextlib
import os
import select
import signal
import socket
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from dist_runtime.errors import StartupError
from dist_runtime.protocol import devices
from dist_runtime.protocol.node_messages import SLOT_NUMBER, ForkServerConfig, scratch_dir_of
from dist_runtime.record.status import Failure
from dist_runtime.system import numa, processes


def serve(
    config: ForkServerConfig, preload: Callable[[ForkServerConfig], Failure | None]
) -> tuple[ForkServerConfig, Failure | None]:
    """Fork a server whenever the supervisor asks for one.

    It returns only there, with that server's config, and with what keeps it from starting ranks.
    A failed `preload` is tried again for each server, or one passing error would fail all the job's runs.
    """
    servers: dict[int, int] = {}  # process ids, by slot
    problem = preload(config)
    signal.signal(signal.SIGCHLD, lambda *_: _kill_orphans(servers))
    with socket.socket(fileno=config.control_fd) as control:
        while True:
            if problem:
                select.select([control], [], [])  # left unread, since `preload` may start this program anew
                # An import's children are no orphans.
                with processes.handling([signal.SIGCHLD], lambda *_: None):
                    problem = preload(config)
            slot, control_fd = _next_request(control)
            with processes.signal_mask(signal.SIG_BLOCK, [signal.SIGCHLD]):
                if slot in servers:
                    os.kill(servers[slot], signal.SIGKILL)
                servers[slot] = os.fork()
                if servers[slot] == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    break
            os.close(control_fd)
    processes.adopt_orphans()
    own = replace(config, control_fd=control_fd, scratch_dir=scratch_dir_of(config.scratch_dir, slot))
    try:
        _take_slot(config, slot)
    except StartupError:
        gpus = config.slots.gpus(config.layout)
        what = f"has fewer than the job's {gpus} GPUs in CUDA_VISIBLE_DEVICES. Check hydra.launcher.setup."
        return own, Failure(socket.gethostname(), what, "setup")
    return own, problem


def _next_request(control: socket.socket) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        request, fds, _, _ = socket.recv_fds(control, SLOT_NUMBER.size, 1)
        if fds:
            return SLOT_NUMBER.unpack(request)[0], fds[0]
    os._exit(0)  # the supervisor is gone, which each server finds out for itself


def _kill_orphans(servers: dict[int, int]) -> None:
    """Kill what a dead server has left to us. Each death brings us the next generation."""
    with contextlib.suppress(ChildProcessError):
        while ended := os.waitpid(-1, os.WNOHANG)[0]:
            for slot in [slot for slot, pid in servers.items() if pid == ended]:
                del servers[slot]
    for child in psutil.Process().children():
        if child.pid not in servers.values():
            with contextlib.suppress(psutil.Error):
                child.kill()


def _take_slot(config: ForkServerConfig, slot: int) -> None:
    os.environ.update(devices.of_slot(os.environ, config.layout, config.slots, slot))
    allowed = os.sched_getaffinity(0)
    if config.binds_cpus and len(allowed) >= config.slots.count * config.layout.ranks_per_task:
        os.sched_setaffinity(0, numa.divide(allowed, config.slots.count)[config.slots.place_of(slot)])
