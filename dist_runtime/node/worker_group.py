"""The supervisor's side of its fork server, and of the ranks that this forks."""

import asyncio
import contextlib
import functools
import shutil
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.node import native_errors, tasks, worker_env
from dist_runtime.node.context import JobContext
from dist_runtime.node.fork_servers import HURRIED_CLEAR_S, ForkServers
from dist_runtime.node.probe import Probe
from dist_runtime.node.snapshot_memory import SnapshotMemory
from dist_runtime.protocol.channel import MAX_LINE, Channel
from dist_runtime.protocol.failure_kinds import MEMORY_CURE
from dist_runtime.protocol.node_messages import (
    CHECK_GPUS,
    CLEAR,
    FORK,
    FromRank,
    Heartbeat,
    Stack,
    Start,
)
from dist_runtime.protocol.rank_messages import Assignment, Exited, Failed, Finished, Report, Stop, Stopped
from dist_runtime.record import folder
from dist_runtime.record.status import Failure, Usage
from dist_runtime.system import files, memory, network, processes

_CLEAR_WHILE_IMPORTING_S = 1
_IDLE_S = 10
_SAMPLE_EVERY_S = 30


@dataclass(frozen=True)
class _Rank:
    link: Channel[Report]
    probe: Probe
    relay: asyncio.Future[None]
    stderr: native_errors.Relay | None


class WorkerGroup:
    """Starts, watches and kills one task's ranks in one slot, and passes what they say to `report`."""

    def __init__(self, servers: ForkServers, context: JobContext, report: Callable[[FromRank], None]) -> None:
        self._servers, self._context, self._report = servers, context, report
        self._ranks: list[_Rank] = []
        self._snapshots = SnapshotMemory()
        self._sampled = Usage()
        self._sampling: asyncio.Future[None] | None = None
        self._scratch_dir = servers.scratch_dir(context.slot)
        self._start_fork_server()

    async def start(self, start: Start) -> None:
        """Fork the ranks of an attempt, from a new fork server if the last has ended."""
        self._snapshots.begin(start)
        if not self._has_fork_server():
            self._control.close()
            self._start_fork_server()
        elif start.doubts_gpus:
            with contextlib.suppress(OSError):
                self._control.send(CHECK_GPUS)
        await asyncio.to_thread(shutil.rmtree, self._scratch_dir, ignore_errors=True)
        interface = network.interface_towards(start.master_address)
        for assignment in worker_env.assignments(
            self._context, start, self._servers.env, interface, self._scratch_dir
        ):
            self._ranks.append(await self._fork(assignment))
        self._sampled, self._sampling = Usage(), tasks.spawn(self._sample_usage())

    def ask_to_stop(self) -> None:
        for rank in self._ranks:
            rank.link.send(Stop())

    def heartbeat(self) -> Heartbeat:
        probes = [rank.probe for rank in self._ranks]
        # Each rank's own peak includes the pages that it shares with the others.
        noted = (probe.progress.usage for probe in probes)
        usage = functools.reduce(functools.partial(Usage.beside, is_same_node=False), noted, Usage())
        return Heartbeat(
            steps_passed=sum(probe.progress.beats for probe in probes),
            is_busy=any(probe.progress.is_busy for probe in probes),
            is_stopped=any(probe.is_stopped for probe in probes),
            steps=probes[0].progress.steps if probes and probes[0].rank == 0 else None,
            usage=usage.at_least(self._sampled),
        )

    async def stacks(self, is_doomed: bool) -> list[Stack]:
        """The stacks of the ranks that are alive."""
        living = (rank.probe for rank in self._ranks if not rank.probe.has_exited)
        return await asyncio.gather(
            *(probe.stack(self._context.job.task.node_name, is_doomed) for probe in living)
        )

    async def clear(self, patience_s: float = HURRIED_CLEAR_S) -> bool:
        """Kill the ranks and all that they started. False if some process lives on.

        What they say from here on is not passed on.
        """
        ranks, self._ranks = self._ranks, []
        self._snapshots.end()
        if self._sampling is not None:
            self._sampling.cancel()
        deadline = time.monotonic() + patience_s
        await asyncio.to_thread(self._servers.keep_staged)
        pids = [pid for rank in ranks if (pid := rank.probe.progress.pid)]
        timeout_s = patience_s if pids else _CLEAR_WHILE_IMPORTING_S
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
        self._control.close()
        left_s = max(1, deadline - time.monotonic())
        if self._context.batch.slots.count == 1:
            return await asyncio.to_thread(self._servers.kill_all, left_s)
        self._start_fork_server()  # which kills the last, and so this slot's ranks and no others
        return await asyncio.to_thread(processes.await_deaths, pids, left_s)

    def close(self) -> None:
        self._snapshots.free()
        self._control.close()

    async def _sample_usage(self) -> None:
        """Measure the ranks and their workers, less and less often, since memory maps are slow to read."""
        pause_s = 1.0
        while True:
            await asyncio.sleep(pause_s)
            pids = [
                pid for rank in self._ranks if not rank.probe.has_exited and (pid := rank.probe.progress.pid)
            ]
            self._sampled = self._sampled.at_least(
                Usage(*await asyncio.to_thread(memory.measure_trees, pids))
            )
            pause_s = min(_SAMPLE_EVERY_S, 1.5 * pause_s)

    def _start_fork_server(self) -> None:
        self._oom_kills_at_start = memory.oom_kills()
        self._control = self._servers.start(self._context.slot)

    def _has_fork_server(self) -> bool:
        try:
            return self._control.recv(1, socket.MSG_PEEK) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def _fork(self, assignment: Assignment) -> _Rank:
        ours, theirs = socket.socketpair()
        probe = Probe(assignment.rank)
        log = _stderr_file(assignment)
        stderr = native_errors.Relay() if log is None and assignment.layout.device == "cuda" else None
        shared = [self._servers.staged.fd, *probe.fds, *self._snapshots.fds(assignment.rank)]
        socket.send_fds(ours, [b"p"], [*shared, *([stderr.fd] if stderr else [])])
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
            if isinstance(report, Finished | Stopped):
                self._snapshots.free()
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
        start = probe.progress.stderr_start
        tail = await asyncio.to_thread(files.read_tail, stderr, native_errors.TAIL_BYTES, start)
    else:
        tail = stderr.tail() if stderr else b""
    return native_errors.last_error(tail)
