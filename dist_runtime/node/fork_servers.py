"""Starting and ending a task's fork servers, of which each slot has one."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from dist_runtime.node import worker_env
from dist_runtime.node.context import JobContext
from dist_runtime.protocol.node_messages import SLOT_NUMBER, ForkServerConfig, scratch_dir_of
from dist_runtime.record.plan import Replay
from dist_runtime.system import files, leases, processes

HURRIED_CLEAR_S = 20


class ForkServers:
    """The process that imports torch for a task, and what the task's slots share.

    With one slot that process is the fork server. With more, it forks a server for each.
    """

    def __init__(self, context: JobContext) -> None:
        self._context, self._slots = context, context.batch.slots
        self.env = worker_env.fork_server_environment(context, os.environ)
        self.staged, self._holds = leases.Register(), leases.Holds()
        self._scratch_dir = str(leases.folder_for(Path(tempfile.gettempdir()), secrets.token_hex(4)))
        self._process: subprocess.Popen[bytes] | None = None
        self._to_parent: socket.socket | None = None  # of the slots' servers

    def scratch_dir(self, slot: int) -> str:
        return scratch_dir_of(self._scratch_dir, slot)

    def start(self, slot: int) -> socket.socket:
        """Kill the slot's fork server if it has one, and return the connection to a new one."""
        if self._slots.count == 1:
            return self._launch()
        if self._to_parent is None or self._process is None or self._process.poll() is not None:
            self._to_parent = self._launch()
            self._to_parent.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)  # for while it imports
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs, contextlib.suppress(OSError):  # if the parent has just died, `ours` is closed unused
            socket.send_fds(self._to_parent, [SLOT_NUMBER.pack(slot)], [theirs.fileno()])
        return ours

    def keep_staged(self) -> None:
        """Hold on to the folders that the ranks have staged, for the next attempt or run."""
        for staged in self.staged.folders():
            with contextlib.suppress(OSError):
                self._holds.take(staged)

    def kill_all(self, timeout_s: float) -> bool:
        """Kill every process below the supervisor. False if some live on."""
        is_clean = processes.kill_descendants(timeout_s)
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process is not None:
                self._process.wait(1)
        return is_clean

    def close(self) -> None:
        """Kill all that is left, and remove the task's temporary and staged files."""
        self.kill_all(HURRIED_CLEAR_S)
        if self._to_parent is not None:
            self._to_parent.close()
        for slot in range(self._slots.count):
            shutil.rmtree(self.scratch_dir(slot), ignore_errors=True)
        self._holds.release()
        self.staged.remove_unheld()

    def _launch(self) -> socket.socket:
        batch, sweep = self._context.batch, self._context.sweep
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        places = worker_env.placements(batch.layout, 0, self._context.job.task.local_id)
        config = ForkServerConfig(
            control_fd=theirs.fileno(),
            register_fd=self.staged.fd,
            layout=batch.layout,
            slots=batch.slots,
            local_ranks=[place.local_rank for place in places],
            rendezvous_timeout_s=batch.policy.rendezvous_timeout_s,
            binds_cpus=batch.policy.binds_cpus and not worker_env.is_placed_by_openmp(self.env),
            preload=batch.policy.preload,
            import_root=sweep.app.import_root if isinstance(sweep.app, Replay) else None,
            code=batch.code,
            scratch_dir=self._scratch_dir,
        )
        entry = processes.entry_arguments("dist_runtime.worker.forkserver")
        command = [sys.executable, "-u", *sweep.python_flags, *entry, files.encode(config).decode()]
        passed = [theirs.fileno(), self.staged.fd, *worker_env.pmi_fds(self.env)]
        with theirs, processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
            self._process = subprocess.Popen(command, env=self.env, pass_fds=passed)
        return ours
