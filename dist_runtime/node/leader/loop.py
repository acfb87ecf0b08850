"""The leader: one per job, inside the first supervisor. It conducts attempts until the job should end."""

import asyncio
import socket

from dist_runtime.errors import StartupError
from dist_runtime.node.context import Post
from dist_runtime.node.leader.attempt import Conductor
from dist_runtime.node.leader.attempt_state import Tally
from dist_runtime.node.leader.controller import Tenure
from dist_runtime.node.leader.status_writer import Ledger
from dist_runtime.node.rendezvous import Lobby
from dist_runtime.protocol.node_messages import Leave
from dist_runtime.record.status import Failure
from dist_runtime.system import processes


async def lead(post: Post, tenure: Tenure) -> int:
    """Returns the job's exit status, once every supervisor has been told it."""
    processes.allow_open_files(post.batch.layout.tasks)
    lobby = Lobby(post)
    for ledger in tenure.ledgers:
        ledger.record.sweep_up()
    status = None
    while status is None:
        tally = await _attempt(post, lobby, tenure.ledgers[0])
        # In a thread, like all that may block: a leader that answers no heartbeat is taken for dead.
        status = await asyncio.to_thread(tenure.conclude, tally)
    lobby.broadcast(Leave(status))
    return status


async def _attempt(post: Post, lobby: Lobby, ledger: Ledger) -> Tally:
    tally = Tally(post.batch.layout.world_size)
    await asyncio.to_thread(ledger.open_attempt)
    try:
        tally.lost = await lobby.gather(lambda absent: ledger.note(lost_hosts=absent))
        if not tally.lost:
            await Conductor(post, lobby, ledger, tally).conduct()
    except StartupError as error:
        tally.fail(Failure(socket.gethostname(), f"cannot start: {error}", "setup"))
    return tally
