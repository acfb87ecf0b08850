"""A job of any size on loopback: the real leader and supervisors, with stand-ins for ranks and SLURM."""

import asyncio
import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.loop import lead
from dist_runtime.node.supervisor import Supervisor
from dist_runtime.protocol.channel import Channel
from dist_runtime.protocol.node_messages import FromRank, Heartbeat, Notice, Stack, Start
from dist_runtime.protocol.rank_messages import Exited, Failed, Listening, Report, Saved, Stopped
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT, Author, Batch, Code, Layout, Pickled, Policy, Run, Sweep
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.interface import JobView, Peer, Task

RANKS_PER_NODE = 8


@dataclass(frozen=True)
class Cost:
    seconds: float
    leader_cpu_s: float
    messages: int
    slurm_calls: int
    new_files: int


@dataclass
class _Job:
    task: Task
    calls: Path
    is_foreground: bool = False

    def view(self) -> JobView:
        self._count()
        return JobView("running")

    def peers(self) -> dict[str, Peer]:
        return {}

    def cancel_pending(self, job_ids: list[str]) -> None:
        """Do nothing: the simulated sweep has one job."""

    def keep_others_off(self, nodes: list[str], batches: object) -> None:
        """Do nothing: the simulated sweep has one job."""

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        self._count()
        return nodes

    def carry_on(self, batch: Batch, script: Path, avoided: list[str], *, prefers_successor: bool) -> str:
        self._count()
        return self.task.job_id

    def withdraw(self, successor: str) -> None:
        """Do nothing: this job never has a successor."""

    def give_way(self, successor: str) -> None:
        self._count()

    def _count(self) -> None:
        with self.calls.open("a") as file:
            file.write(".")
        time.sleep(0.05)  # as a controller takes to answer


@dataclass
class _WorkerGroup:
    context: JobContext
    report: Callable[[FromRank], None]
    attempt: int = -1
    beats: int = 0

    @property
    def numbers(self) -> range:
        first = self.context.job.task.node_rank * RANKS_PER_NODE
        return range(first, first + RANKS_PER_NODE)

    def say(self, *reports: Report) -> None:
        for rank in self.numbers:
            for report in reports:
                self.report(FromRank(rank, report, self.beats))

    def crash(self, culprit: int) -> None:
        for rank in self.numbers:
            if rank != culprit:
                echo = Failure("", "lost its peer", "echo", rank, traceback="." * 2000)
                self.report(FromRank(rank, Failed(echo)))
            self.report(FromRank(rank, Exited(-signal.SIGKILL if rank == culprit else 1)))

    async def start(self, start: Start) -> None:
        self.say(Listening(can_resume=True))
        self.attempt = start.attempt.number

    def ask_to_stop(self) -> None:
        if self.context.hosts_leader:
            self.report(FromRank(0, Saved(self.beats)))
        self.say(Stopped(), Exited(75))

    def heartbeat(self) -> Heartbeat:
        self.beats += 1
        return Heartbeat(steps_passed=self.beats)

    async def stacks(self, is_doomed: bool) -> list[Stack]:
        return []

    async def clear(self, patience_s: float = 0) -> bool:
        return True

    def close(self) -> None:
        pass


class Simulation:
    """The supervisors share this process, and the leader has one of its own."""

    def __init__(self, folder: Path, nodes: int) -> None:
        self._folder, self._nodes = folder, nodes
        self._ranks: list[_WorkerGroup] = []
        self._messages = 0
        self.costs: dict[str, Cost] = {}
        (folder / "calls").touch()

    def run(self, ending: str, idle_s: float) -> dict[str, Cost]:
        """Meet, idle, restart after a crash, and then end by a "notice" or by a "lost leader"."""
        contexts = list(self._contexts())
        self._leader = multiprocessing.get_context("fork").Process(target=_lead, args=[contexts[0]])
        self._leader.start()
        try:
            with self._counting_messages():
                asyncio.run(self._live(contexts, ending, idle_s))
        finally:
            self._leader.kill()
            self._leader.join()
        return self.costs

    async def _live(self, contexts: list[JobContext], ending: str, idle_s: float) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self._nodes))  # one for each
        with self._measuring("rendezvous"):
            supervisors = [Supervisor(context, self._make_ranks) for context in contexts]
            serving = asyncio.gather(*(supervisor.serve() for supervisor in supervisors))
            await self._attempt_begins(0)
        await asyncio.sleep(min(idle_s, 1))
        with self._measuring("idle"):
            await asyncio.sleep(idle_s)
        with self._measuring("restart"):
            for ranks in self._ranks:  # the worst order: every other rank's echo comes before the cause
                ranks.crash(culprit=self._ranks[-1].numbers[-1])
            await self._attempt_begins(1)
        with self._measuring(ending):
            if ending == "notice":
                for supervisor in supervisors:
                    supervisor.send(Notice(int(signal.SIGUSR2)))
            else:
                self._leader.kill()
            await serving

    def _make_ranks(self, context: JobContext, report: Callable[[FromRank], None]) -> Any:
        self._ranks.append(_WorkerGroup(context, report))
        return self._ranks[-1]

    async def _attempt_begins(self, attempt: int) -> None:
        while any(ranks.attempt != attempt for ranks in self._ranks):
            if not self._leader.is_alive():
                raise RuntimeError("The leader has ended.")
            await asyncio.sleep(0.005)

    @contextlib.contextmanager
    def _measuring(self, phase: str) -> Iterator[None]:
        def now() -> tuple[float, float, int, int, int]:
            cpu_s = sum(psutil.Process(self._leader.pid).cpu_times()[:2])
            files = sum(path.is_file() for path in self._folder.rglob("*"))
            return time.monotonic(), cpu_s, self._messages, (self._folder / "calls").stat().st_size, files

        before = now()
        yield
        self.costs[phase] = Cost(*(new - old for new, old in zip(now(), before, strict=True)))  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _counting_messages(self) -> Iterator[None]:
        send, receive = Channel.send, Channel.receive

        def counted_send(channel: Channel[Any], message: object) -> None:
            self._messages += 1
            send(channel, message)

        async def counted_receive(channel: Channel[Any]) -> Any:
            message = await receive(channel)
            self._messages += message is not None
            return message

        with mock.patch.multiple(Channel, send=counted_send, receive=counted_receive):
            yield

    def _contexts(self) -> Iterator[JobContext]:
        name, names = str(self._folder), [f"node{number:04d}" for number in range(self._nodes)]
        sweep = Sweep(FORMAT, "id", 0, name, False, "python", "", Pickled([]), [], name, "app", None, [], [])
        layout = Layout(self._nodes, 1, RANKS_PER_NODE, 0, "cpu", None)
        policy = Policy(None, "lo", 300, [], 120, None, None, None)
        batch = Batch(0, 0, Author("", 0, 0, 0), Code([]), layout, policy, 1, [Run(0, [], name, "0", {}, [])])
        for node, node_name in enumerate(names):
            task = Task("7", "7-0", 0, node, 0, node_name, names, RANKS_PER_NODE)
            yield JobContext(SweepRecord(self._folder), sweep, batch, _Job(task, self._folder / "calls"))


def _lead(context: JobContext) -> None:
    async def lead_and_linger() -> None:
        await lead(context, JobController(context))
        await asyncio.sleep(60)

    asyncio.run(lead_and_linger())
