"""The supervisor's side of its fork server, and of the ranks that this forks."""

import asyncio
import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.node import native_errors, tasks, worker_env
from dist_runtime.node.context import JobContext
from dist_runtime.node.probe import Probe
from dist_runtime.protocol.channel import MAX_LINE, Channel
from dist_runtime.protocol.failure_kinds import MEMORY_CURE
from dist_runtime.protocol.node_messages import (
    CHECK_GPUS,
    CLEAR,
    FORK,
    ForkServerConfig,
    FromRank,
    Heartbeat,
    Stack,
    Start,
)
from dist_runtime.protocol.rank_messages import Assignment, Exited, Failed, Report, Stop
from dist_runtime.record import folder
from dist_runtime.record.plan import Replay
from dist_runtime.record.status import Failure
from dist_runtime.system import files, leases, memory, network, processes

_HURRIED_CLEAR_S = 20
_CLEAR_WHILE_IMPORTING_S = 1
_IDLE_S = 10


@dataclass(frozen=True)
class _Rank:
    link: Channel[Report]
    probe: Probe
    relay: asyncio.Future[None]
    stderr: native_errors.Relay | None


class WorkerGroup:
    """Starts, watches and kills one task's ranks, and passes what they say to `report`."""

    def __init__(self, context: JobContext, report: Callable[[FromRank], None]) -> None:
        self._context, self._report = context, report
        self._env = worker_env.fork_server_environment(context, os.environ)
        self._ranks: list[_Rank] = []
        self._scratch_dir = os.path.join(tempfile.gettempdir(), f"dist-{secrets.token_hex(6)}")
        self._staged, self._holds = leases.Register(), leases.Holds()
        self._start_fork_server()

    async def start(self, start: Start) -> None:
        """Fork the ranks of an attempt, from a new fork server if the last has ended."""
        if self._fork_server.poll() is not None:
            self._control.close()
            self._start_fork_server()
        elif start.doubts_gpus:
            with contextlib.suppress(OSError):
                self._control.send(CHECK_GPUS)
        await asyncio.to_thread(shutil.rmtree, self._scratch_dir, ignore_errors=True)
        interface = network.interface_towards(start.master_address)
        for assignment in worker_env.assignments(
            self._context, start, self._env, interface, self._scratch_dir
        ):
            self._ranks.append(await self._fork(assignment))

    def ask_to_stop(self) -> None:
        for rank in self._ranks:
            rank.link.send(Stop())

    def heartbeat(self) -> Heartbeat:
        probes = [rank.probe for rank in self._ranks]
        return Heartbeat(
            steps_passed=sum(probe.progress.beats for probe in probes),
            is_busy=any(probe.progress.is_busy for probe in probes),
            is_stopped=any(probe.is_stopped for probe in probes),
            steps=probes[0].progress.steps if probes and probes[0].rank == 0 else None,
        )

    async def stacks(self, is_doomed: bool) -> list[Stack]:
        """The stacks of the ranks that are alive."""
        living = (rank.probe for rank in self._ranks if not rank.probe.has_exited)
        return await asyncio.gather(
            *(probe.stack(self._context.job.task.node_name, is_doomed) for probe in living)
        )

    async def clear(self, patience_s: float = _HURRIED_CLEAR_S) -> bool:
        """Kill the ranks and all that they started. False if some process lives on.

        What they say from here on is not passed on.
        """
        ranks, self._ranks = self._ranks, []
        deadline = time.monotonic() + patience_s
        await asyncio.to_thread(self._keep_staged)
        timeout_s = patience_s if any(rank.probe.progress.pid for rank in ranks) else _CLEAR_WHILE_IMPORTING_S
        for rank in ranks:
            rank.relay.cancel()
            rank.link.close()
            rank.probe.close()
            if rank.stderr is not None:
                rank.stderr.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            self._control.send(CLEAR)
            answer = asyncio.get_running_loop().sock_recv(self._control, 1)
            if await asyncio.wait_for(answer, timeout_s):
                return True
        return await asyncio.to_thread(self._kill_everything, max(1, deadline - time.monotonic()))

    def close(self) -> None:
        """Kill all that is left, and remove the task's temporary and staged files."""
        self._kill_everything(_HURRIED_CLEAR_S)
        self._control.close()
        shutil.rmtree(self._scratch_dir, ignore_errors=True)
        self._holds.release()
        self._staged.remove_unheld()

    def _keep_staged(self) -> None:
        """Hold on to the folders that the ranks have staged, for the next attempt or run."""
        for staged in self._staged.folders():
            with contextlib.suppress(OSError):
                self._holds.take(staged)

    def _kill_everything(self, timeout_s: float) -> bool:
        is_clean = processes.kill_descendants(timeout_s)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._fork_server.wait(1)
        return is_clean

    def _start_fork_server(self) -> None:
        layout, policy, sweep = self._context.batch.layout, self._context.batch.policy, self._context.sweep
        task = self._context.job.task
        self._oom_kills_at_start = memory.oom_kills()
        self._control, theirs = socket.socketpair()
        self._control.setblocking(False)
        config = ForkServerConfig(
            control_fd=theirs.fileno(),
            register_fd=self._staged.fd,
            layout=layout,
            local_ranks=[place.local_rank for place in worker_env.placements(layout, 0, task.local_id)],
            rendezvous_timeout_s=policy.rendezvous_timeout_s,
            binds_cpus=policy.binds_cpus and not worker_env.is_placed_by_openmp(self._env),
            preload=policy.preload,
            import_root=sweep.app.import_root if isinstance(sweep.app, Replay) else None,
            code=self._context.batch.code,
            scratch_dir=self._scratch_dir,
        )
        entry = processes.entry_arguments("dist_runtime.worker.forkserver")
        command = [sys.executable, "-u", *sweep.python_flags, *entry, files.encode(config).decode()]
        with theirs, processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
            self._fork_server = subprocess.Popen(
                command,
                env=self._env,
                pass_fds=[theirs.fileno(), self._staged.fd, *worker_env.pmi_fds(self._env)],
            )

    async def _fork(self, assignment: Assignment) -> _Rank:
        ours, theirs = socket.socketpair()
        probe = Probe(assignment.rank)
        log = _stderr_file(assignment)
        stderr = native_errors.Relay() if log is None and assignment.layout.device == "cuda" else None
        socket.send_fds(ours, [b"p"], [self._staged.fd, *probe.fds, *([stderr.fd] if stderr else [])])
        # If the fork server has died, the link closes unused and says so.
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._control, [FORK], [theirs.fileno()])
        link = Channel[Report](*await asyncio.open_connection(sock=ours, limit=MAX_LINE), Report)
        link.send(assignment)
        return _Rank(link, probe, tasks.spawn(self._relay(link, probe, stderr or log)), stderr)

    async def _relay(
        self, link: Channel[Report], probe: Probe, stderr: native_errors.Relay | Path | None
    ) -> None:
        oom_kills, started = memory.oom_kills(), time.time()
        while (report := await link.receive()) is not None and not isinstance(report, Exited):
            self._report(FromRank(probe.rank, report, probe.progress.step))
        probe.has_exited = True
        if report is None:
            report = Failed(self._why_silent(link))
        else:
            steps = probe.progress.steps
            report = Exited(
                report.status,
                last_words=probe.take_dump(),
                ran_out_of_memory=report.status == -signal.SIGKILL and memory.oom_kills() > oom_kills,
                was_idle=time.time() - (steps.last_at if steps else started) > _IDLE_S,
                native_error=await _native_error(stderr, probe) if report.status == -signal.SIGABRT else "",
            )
        self._report(FromRank(probe.rank, report, probe.progress.step))

    def _why_silent(self, link: Channel[Report]) -> Failure:
        """Why a rank's link has closed without the fork server's word on its exit."""
        host, lost = socket.gethostname(), "lost the process that starts its ranks"
        if link.error:
            return Failure(host, f"has a rank that {link.error}", "kill")
        if memory.oom_kills() > self._oom_kills_at_start:
            return Failure(host, f"{lost}, likely for running out of memory. {MEMORY_CURE}", "memory")
        return Failure(host, f"{lost}; the job's log may say why", "kill")


def _stderr_file(assignment: Assignment) -> Path | None:
    if assignment.has_own_log:
        return folder.rank_log(assignment.output_dir, assignment.rank)
    return native_errors.own_stderr_file()


async def _native_error(stderr: native_errors.Relay | Path | None, probe: Probe) -> str:
    if isinstance(stderr, Path):
        tail = await asyncio.to_thread(native_errors.read_tail, stderr, probe.progress.stderr_start)
    else:
        tail = stderr.tail() if stderr else b""
    return native_errors.last_error(tail)
