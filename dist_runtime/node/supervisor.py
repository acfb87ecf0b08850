"""A supervisor's life: pass signals and rank reports up to the leader, and carry out what it says."""

import asyncio
import logging
import os
import signal
import socket
import sys
from pathlib import Path

from dist_runtime.errors import StartupError
from dist_runtime.node import environment, ledger, meeting
from dist_runtime.node.channel import Channel
from dist_runtime.node.leader import lead
from dist_runtime.node.messages import Clear, Cleared, FromLeader, Leave, Notice, Start
from dist_runtime.node.post import Post
from dist_runtime.node.ranks import Ranks
from dist_runtime.node.tally import Tally
from dist_runtime.rank.messages import Stop
from dist_runtime.record.folder import SweepRecord
from dist_runtime.scheduler.local import LocalJob
from dist_runtime.scheduler.slurm_job import SlurmJob
from dist_runtime.system import network, processes

log = logging.getLogger(__name__)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="[%(asctime)s][dist] %(message)s")
    post = _take_post(SweepRecord(Path(sys.argv[1])), int(sys.argv[2]))
    status = post.record.read_status()
    # SLURM can start a job again after it has finished, or after it has handed its run to a successor.
    if status is not None and (status.is_finished or status.job_id != post.job.task.job_id):
        log.info("Run %d is %s in job %s; nothing to do", post.run.index, status.state, status.job_id)
        sys.exit(ledger.exit_status(status))
    processes.adopt_orphans()
    exit_status = asyncio.run(_supervise(post))
    sys.exit(exit_status)


def _take_post(record: SweepRecord, batch_number: int) -> Post:
    sweep, batch = record.read_sweep(), record.read_batch(batch_number)
    if os.environ["SUBMITIT_EXECUTOR"] == "local":
        return Post(record, sweep, batch, LocalJob(os.environ))
    return Post(record, sweep, batch, SlurmJob(os.environ, batch.layout.tasks_per_node))


async def _supervise(post: Post) -> int:
    supervisor = _Supervisor(post)
    work = [supervisor.serve(), lead(post)] if post.hosts_leader else [supervisor.serve()]
    try:
        done, _ = await asyncio.wait(map(asyncio.create_task, work), return_when=asyncio.FIRST_COMPLETED)
        return max(task.result() for task in done)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, processes.NOTICES)  # our own requeue sends one
        supervisor.close()


class _Supervisor:
    def __init__(self, post: Post) -> None:
        self._post = post
        self._leader: Channel[FromLeader] | None = None
        self._unsent: list[object] = []
        self._attempt: int | None = None
        self._env = environment.template_environment(post, os.environ)
        self._ranks = Ranks(post, self._env, self._send)  # it imports torch while the nodes meet
        for number in processes.NOTICES:
            asyncio.get_running_loop().add_signal_handler(number, self._send, Notice(int(number)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.NOTICES)

    async def serve(self) -> int:
        try:
            self._leader = await meeting.join(self._post)
        except StartupError as error:
            log.error("The supervisor on %s %s", socket.gethostname(), error)
            return 1
        for message in self._unsent:
            self._leader.send(message)
        while (order := await self._leader.receive()) is not None:
            match order:
                case Start():
                    await self._start(order)
                case Stop():
                    self._ranks.ask_to_stop()
                case Clear():
                    await self._ranks.clear()
                    self._send(Cleared())
                case Leave(status):
                    return status
        return await self._stand_in()

    def close(self) -> None:
        self._ranks.close()

    def _send(self, message: object) -> None:
        if self._leader is None:
            self._unsent.append(message)
        else:
            self._leader.send(message)

    async def _start(self, start: Start) -> None:
        self._attempt = start.attempt
        # gloo would advertise whatever the host name resolves to. NCCL chooses better than we could.
        is_chosen = "GLOO_SOCKET_IFNAME" in self._env
        interface = None if is_chosen else network.interface_towards(start.master_address)
        await self._ranks.start(environment.assignments(self._post, start, interface))

    async def _stand_in(self) -> int:
        """The leader is gone. Every survivor offers to close the attempt, and one of them gets to."""
        await self._ranks.clear()
        first_node = self._post.job.task.node_names[0]
        log.error("Lost the first supervisor, on %s", first_node)
        status = self._post.record.read_status()
        if status is None or self._attempt != len(status.attempts) - 1:
            return os.EX_TEMPFAIL
        tally = Tally(self._post.batch.layout.world_size)
        tally.lose(first_node)
        return ledger.close_attempt(self._post, status, tally) or os.EX_TEMPFAIL
