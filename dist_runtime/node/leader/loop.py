"""The leader's main loop: keep the job's slots at work, and then end the job or carry it on."""

import asyncio
import signal
import socket

from dist_runtime.errors import StartupError
from dist_runtime.node import tasks
from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.attempt import AttemptMonitor
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.dispatcher import Dispatcher
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.node.rendezvous import ControlServer
from dist_runtime.protocol.node_messages import Leave, Notice
from dist_runtime.record.status import Failure
from dist_runtime.system import disk, processes

_LOOK_EVERY_S = 15  # for runs that have come free, while a slot is empty


async def lead(context: JobContext, controller: JobController) -> int:
    """Run attempts until the job should end. Returns its exit status, once every supervisor is told it."""
    processes.allow_open_files(context.batch.layout.tasks)
    servers = [ControlServer(slot) for slot in context.each_slot()]
    # In threads, like all that may block: a leader that answers no heartbeat is taken for dead.
    await asyncio.to_thread(controller.begin)
    if len(servers) > 1 or not controller.writers:  # otherwise the first attempt gathers, and tells of it
        await asyncio.gather(*(server.gather(lambda _absent: None) for server in servers))
    dispatcher = Dispatcher(context, controller.backlog)
    while True:
        await _keep_slots_busy(servers, controller, dispatcher)
        if (status := await asyncio.to_thread(controller.leave)) is not None:
            break
        dispatcher.reset()
        for server in servers:  # an empty slot has not taken the notice that is now dealt with
            server.discard(Notice(int(signal.SIGUSR2)))
    for server in servers:
        server.broadcast(Leave(status))
    return status


async def _keep_slots_busy(
    servers: list[ControlServer], controller: JobController, dispatcher: Dispatcher
) -> None:
    """Returns when no attempt is under way, and none is to start in this allocation."""
    busy: dict[int, StatusWriter] = {}
    slots: dict[asyncio.Future[bool], int] = {}
    while True:
        if not controller.is_leaving and len(busy) < len(servers):
            for slot, writer in (await asyncio.to_thread(dispatcher.assign, dict(busy))).items():
                busy[slot] = writer
                slots[tasks.spawn(_attempt(servers[slot], controller, writer))] = slot
        if not busy:
            return
        ended, _ = await asyncio.wait(slots, timeout=_LOOK_EVERY_S, return_when=asyncio.FIRST_COMPLETED)
        for attempt in ended:
            slot = slots.pop(attempt)
            dispatcher.note_end(slot, busy.pop(slot), is_slot_sound=attempt.result())


async def _attempt(server: ControlServer, controller: JobController, writer: StatusWriter) -> bool:
    """Run one attempt, and put its end on record. Returns whether its slot can take another."""
    context = server.context
    state = AttemptState(context.batch.layout.world_size)
    await asyncio.to_thread(writer.open_attempt, context.slot)
    await asyncio.to_thread(writer.catch_up)
    try:
        if writer.trouble is not None:
            raise StartupError(
                f"{context.sweep_record.sweep_dir} has not taken a write for {disk.PATIENCE_S} s "
                f"({writer.trouble.strerror}). Mend that disk, and use `dist-sweep resume`."
            )
        state.lost = await server.gather(lambda absent: writer.note(lost_hosts=absent))
        if not state.lost and not await asyncio.to_thread(writer.is_taken):
            await AttemptMonitor(context, server, writer, state).run()
    except StartupError as error:
        state.fail(Failure(socket.gethostname(), f"cannot start: {error}", "setup"))
    return await asyncio.to_thread(controller.close_attempt, writer, state)
