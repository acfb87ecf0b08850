"""The leader: one per job, inside the first supervisor. It conducts attempts until the job should end."""

import asyncio
import socket

from dist_runtime.errors import StartupError
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.attempt import AttemptMonitor
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.node.rendezvous import ControlServer
from dist_runtime.protocol.node_messages import Leave
from dist_runtime.record.status import Failure
from dist_runtime.system import processes


async def lead(context: JobContext, controller: JobController) -> int:
    """Returns the job's exit status, once every supervisor has been told it."""
    processes.allow_open_files(context.batch.layout.tasks)
    server = ControlServer(context)
    for writer in controller.writers:
        writer.record.sweep_up()
    status = None
    while status is None:
        state = await _attempt(context, server, controller.writers[0])
        # In a thread, like all that may block: a leader that answers no heartbeat is taken for dead.
        status = await asyncio.to_thread(controller.conclude, state)
    server.broadcast(Leave(status))
    return status


async def _attempt(context: JobContext, server: ControlServer, writer: StatusWriter) -> AttemptState:
    state = AttemptState(context.batch.layout.world_size)
    await asyncio.to_thread(writer.open_attempt)
    try:
        state.lost = await server.gather(lambda absent: writer.note(lost_hosts=absent))
        if not state.lost:
            await AttemptMonitor(context, server, writer, state).run()
    except StartupError as error:
        state.fail(Failure(socket.gethostname(), f"cannot start: {error}", "setup"))
    return state
