"""A supervisor's life: pass signals and rank reports up to the leader, and carry out what it says."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dist_runtime.errors import StartupError
from dist_runtime.node import rendezvous
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.loop import lead
from dist_runtime.node.worker_group import WorkerGroup
from dist_runtime.protocol.channel import Channel
from dist_runtime.protocol.node_messages import (
    BEAT_S,
    Clear,
    Cleared,
    Dump,
    Dumped,
    FromLeader,
    FromRank,
    Leave,
    Notice,
    Start,
)
from dist_runtime.protocol.rank_messages import Stop
from dist_runtime.record.folder import SweepRecord
from dist_runtime.scheduler.local import LocalJob
from dist_runtime.scheduler.script import AFTERMATH
from dist_runtime.scheduler.slurm_job import SlurmJob
from dist_runtime.system import processes

log = logging.getLogger(__name__)

_TURN_S = 2


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s][dist] %(message)s")
    context = _take_context(SweepRecord(Path(sys.argv[1])), int(sys.argv[2]))
    if sys.argv[3:] == [AFTERMATH]:
        # Of several nodes, there is no telling which one was to blame.
        sys.exit(_take_over(context, "+".join(context.job.task.node_names[:3]), "was killed", is_last=True))
    controller = JobController(context)
    if not controller.writers:
        log.info("Nothing is left for job %s to do", context.job.task.job_id)
        sys.exit(controller.exit_status)
    processes.adopt_orphans()
    sys.exit(asyncio.run(_supervise(context, controller)))


def _take_context(record: SweepRecord, batch_number: int) -> JobContext:
    sweep, batch = record.read_sweep(), record.read_batch(batch_number)
    if os.environ["SUBMITIT_EXECUTOR"] == "local":
        return JobContext(record, sweep, batch, LocalJob(os.environ))
    return JobContext(
        record, sweep, batch, SlurmJob(os.environ, batch.layout.tasks_per_node, record.relay_dir)
    )


def _take_over(context: JobContext, host: str, what: str, *, is_last: bool = False) -> int:
    state = AttemptState(context.batch.layout.world_size)
    state.lose(host, what)
    return JobController(context).take_over(state, is_last=is_last)


async def _supervise(context: JobContext, controller: JobController) -> int:
    asyncio.get_running_loop().set_exception_handler(_unless_a_peer_left)
    supervisor = Supervisor(context, WorkerGroup)
    serving = asyncio.create_task(supervisor.serve())
    try:
        return await (lead(context, controller) if context.hosts_leader else serving)
    finally:
        serving.cancel()
        supervisor.close()


def _unless_a_peer_left(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio logs a reset connection again when it is collected, long after we have dealt with it."""
    if not isinstance(context.get("exception"), ConnectionError):
        loop.default_exception_handler(context)


class Supervisor:
    def __init__(
        self, context: JobContext, make_ranks: Callable[[JobContext, Callable[[FromRank], None]], WorkerGroup]
    ) -> None:
        self._context = context
        self._leader: Channel[FromLeader] | None = None
        self._unsent: list[object] = []
        self._ranks = make_ranks(context, self.send)  # it imports torch while the nodes meet
        for number in processes.NOTICES:
            asyncio.get_running_loop().add_signal_handler(number, self.send, Notice(int(number)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.NOTICES)

    async def serve(self) -> int:
        try:
            self._leader = await rendezvous.join(self._context)
        except StartupError as error:
            return await self._stand_in(str(error))
        for message in self._unsent:
            self._leader.send(message)
        heart = asyncio.create_task(self._beat())
        try:
            while (order := await self._leader.receive_within(rendezvous.LEADERS_SILENCE_S)) is not None:
                if isinstance(order, Leave):
                    return order.status
                await self._obey(order)
        finally:
            heart.cancel()
            self._leader.close()
        return await self._stand_in(rendezvous.why_lost(self._leader))

    def close(self) -> None:
        for number in processes.NOTICES:  # our own requeue sends one
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        self._ranks.close()

    def send(self, message: object) -> None:
        if self._leader is None:
            self._unsent.append(message)
        else:
            self._leader.send(message)

    async def _beat(self) -> None:
        while True:
            self.send(self._ranks.beat())
            await asyncio.sleep(BEAT_S)

    async def _obey(self, order: FromLeader) -> None:
        match order:
            case Start():
                await self._ranks.start(order)
            case Stop():
                self._ranks.ask_to_stop()
            case Dump(is_doomed):
                for stack in await self._ranks.stacks(is_doomed):
                    self.send(stack)
                self.send(Dumped())
            case Clear():
                self.send(self._ranks.beat())
                self.send(Cleared(await self._ranks.clear(processes.SLOWEST_DEATH_S)))

    async def _stand_in(self, what: str) -> int:
        """The leader is gone. Every survivor offers to close the attempt."""
        await self._ranks.clear()
        first_node = self._context.job.task.node_names[0]
        log.error("The first supervisor, on %s, %s", first_node, what)
        if self._context.hosts_leader:
            return os.EX_TEMPFAIL
        await self._await_turn()
        return await asyncio.to_thread(_take_over, self._context, first_node, what)

    async def _await_turn(self) -> None:
        """The second node goes first, then two more, then four: or every node would ask SLURM at once."""
        task = self._context.job.task
        for _ in range(max(0, task.node_rank.bit_length() - 1) + (task.local_id > 0)):
            await asyncio.sleep(_TURN_S)
            if await asyncio.to_thread(self._context.record.is_closed, task.life):
                return
