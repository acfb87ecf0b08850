"""The supervisor: passes signals and its ranks' reports up to the leader, and carries out its orders."""

import asyncio
import atexit
import functools
import logging
import logging.handlers
import os
import queue
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from dist_runtime.errors import StartupError
from dist_runtime.node import aftermath, rendezvous, tasks
from dist_runtime.node.context import JobContext
from dist_runtime.node.fork_servers import ForkServers
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.loop import lead
from dist_runtime.node.worker_group import WorkerGroup
from dist_runtime.protocol.channel import Channel
from dist_runtime.protocol.node_messages import (
    HEARTBEAT_S,
    AskToStop,
    AttemptId,
    Clear,
    Cleared,
    Dump,
    Dumped,
    FromLeader,
    FromRank,
    Leave,
    Notice,
    OfAttempt,
    Start,
    ToLeader,
)
from dist_runtime.record.folder import SweepRecord
from dist_runtime.scheduler import backends
from dist_runtime.scheduler.script import AFTERMATH, AFTERMATH_OFFSET
from dist_runtime.scheduler.shell import ENV_MARK
from dist_runtime.system import files, processes

log = logging.getLogger(__name__)

_TURN_S = 2
_FILES_PER_RANK = 10


def main() -> None:
    """Run one task of a job. The first arguments are the sweep's folder and the batch's number."""
    _log_from_a_thread()
    folder, number, *more = sys.argv[1:]
    if ENV_MARK in more:
        more, variables = more[: more.index(ENV_MARK)], more[more.index(ENV_MARK) + 1 :]
        os.environ.update({**dict(each.split("=", 1) for each in variables), **os.environ})
    record = SweepRecord(Path(folder))
    if not files.names_in(record.path):
        sys.exit(
            f"{folder} cannot be seen from this job. Put it on a file system that the nodes share, and bind "
            "it into any container."
        )
    sweep, batch = record.read_sweep(), record.read_batch(int(number))
    context = JobContext(record, sweep, batch, backends.current_job(record, batch, is_local=sweep.is_local))
    if more[:1] == [AFTERMATH]:
        sys.exit(AFTERMATH_OFFSET + aftermath.close(context, *more[1:]))
    controller = JobController(context)
    if not controller.writers and context.queue is None:
        log.info("Nothing is left for job %s to do", context.job.task.job_id)
        sys.exit(controller.exit_status)
    processes.adopt_orphans()
    try:
        sys.exit(asyncio.run(_supervise(context, controller)))
    except Exception as error:
        log.exception("The supervisor has failed")
        # It may be this node's fault, such as a full /dev/shm. Any other supervisor's exit the leader sees.
        host, what = context.job.task.node_name, f"raised {error!r}"
        sys.exit(_take_over(context, host, what) if context.hosts_leader else 1)


def _log_from_a_thread() -> None:
    """Write our log from a thread. It is on the shared file system, and must not block the event loop."""
    lines: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handlers = [logging.handlers.QueueHandler(lines)]
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s][dist] %(message)s", handlers=handlers)
    listener = logging.handlers.QueueListener(lines, logging.StreamHandler())
    listener.start()
    atexit.register(listener.stop)


def _take_over(context: JobContext, host: str, what: str) -> int:
    state = AttemptState(context.batch.layout.world_size)
    state.lose(host, what)
    return JobController(context).take_over(state, is_last=False)


async def _supervise(context: JobContext, controller: JobController) -> int:
    slots = context.each_slot()
    processes.allow_open_files(len(slots) * _FILES_PER_RANK * (context.batch.layout.ranks_per_task + 1))
    loop, servers = asyncio.get_running_loop(), ForkServers(context)
    supervisors = [Supervisor(slot, functools.partial(WorkerGroup, servers)) for slot in slots]

    def pass_on(number: int) -> None:
        for supervisor in supervisors:
            supervisor.send(Notice(number))

    for number in processes.NOTICES:
        loop.add_signal_handler(number, pass_on, int(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.NOTICES)
    serving = [tasks.spawn(supervisor.serve()) for supervisor in supervisors]
    try:
        return await tasks.run_guarded(lead(context, controller) if context.hosts_leader else serving[0])
    finally:
        for number in processes.NOTICES:  # our own requeue sends one
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
        for task in serving:
            task.cancel()
        servers.close()
        for supervisor in supervisors:
            supervisor.close()


class Supervisor:
    """One task's link between the leader and the task's ranks in one slot."""

    def __init__(
        self, context: JobContext, make_ranks: Callable[[JobContext, Callable[[FromRank], None]], WorkerGroup]
    ) -> None:
        self._context = context
        self._leader: Channel[FromLeader] | None = None
        self._attempt: AttemptId | None = None
        self._unsent: list[ToLeader] = []
        self._ranks = make_ranks(context, self.send)  # it imports torch while the nodes meet

    async def serve(self) -> int:
        """Obey the leader until it says to leave, or is lost. Returns the task's exit status."""
        try:
            self._leader = await rendezvous.join(self._context)
        except StartupError as error:
            return await self._stand_in(str(error))
        for message in self._unsent:
            self._leader.send(message)
        heartbeats = tasks.spawn(self._send_heartbeats())
        try:
            while (order := await self._leader.receive_within(rendezvous.LEADERS_SILENCE_S)) is not None:
                if isinstance(order, Leave):
                    return order.status
                await self._obey(order)
        finally:
            heartbeats.cancel()
            self._leader.close()
        return await self._stand_in(rendezvous.why_lost(self._leader))

    def close(self) -> None:
        self._ranks.close()

    def send(self, message: ToLeader) -> None:
        if isinstance(message, OfAttempt):
            message = replace(message, attempt=self._attempt)
        if self._leader is None:
            self._unsent.append(message)
        else:
            self._leader.send(message)

    async def _send_heartbeats(self) -> None:
        while True:
            self.send(self._ranks.heartbeat())
            await asyncio.sleep(HEARTBEAT_S)

    async def _obey(self, order: FromLeader) -> None:
        if isinstance(order, OfAttempt) and order.attempt != self._attempt:
            return
        match order:
            case Start():
                self._attempt = order.attempt
                await self._ranks.start(order)
            case AskToStop():
                self._ranks.ask_to_stop()
            case Dump(is_doomed=is_doomed):
                for stack in await self._ranks.stacks(is_doomed):
                    self.send(stack)
                self.send(Dumped())
            case Clear():
                self.send(self._ranks.heartbeat())
                self.send(Cleared(await self._ranks.clear(processes.SLOWEST_DEATH_S)))

    async def _stand_in(self, what: str) -> int:
        """Close the attempt in place of a leader that is gone. Every survivor tries, and one gets to."""
        await self._ranks.clear()
        first_node = self._context.job.task.node_names[0]
        log.error("The first supervisor, on %s, %s", first_node, what)
        if self._context.hosts_leader:
            return os.EX_TEMPFAIL
        await self._await_turn()
        return await asyncio.to_thread(_take_over, self._context, first_node, what)

    async def _await_turn(self) -> None:
        """Wait for this node's turn to close the attempt, so that not all ask SLURM at once.

        The second node goes first, then two more, then four.
        """
        task = self._context.job.task
        for _ in range(max(0, task.node_rank.bit_length() - 1) + (task.local_id > 0)):
            await asyncio.sleep(_TURN_S)
            if await asyncio.to_thread(self._context.record.is_closed, task.life):
                return
