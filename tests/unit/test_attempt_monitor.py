"""The leader's side of an attempt, with the test in the place of its one supervisor."""

import asyncio
import signal
import threading
import time
from unittest.mock import Mock

import pytest

from dist_runtime.errors import StartupError
from dist_runtime.node import rendezvous, tasks
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.loop import lead
from dist_runtime.protocol import endpoint
from dist_runtime.protocol.channel import CUT_SHORT
from dist_runtime.protocol.node_messages import (
    AskToStop,
    AttemptId,
    Clear,
    Cleared,
    FromRank,
    Heartbeat,
    Hello,
    Leave,
    Notice,
    Start,
)
from dist_runtime.protocol.rank_messages import Exited, Failed, Finished, Reached
from dist_runtime.record.folder import RunRecord
from dist_runtime.record.status import Failure, Steps
from dist_runtime.scheduler.interface import JobView
from support.jobs import make_context


def converse(context, supervisor):
    """Runs the leader beside `supervisor(channel, attempt)`, and returns the run's attempts."""

    async def both():
        leading = tasks.spawn(lead(context, JobController(context)))
        channel = await rendezvous.join(context)
        await supervisor(channel, (await next_of(channel, Start)).attempt)
        await leading
        channel.close()

    asyncio.run(tasks.run_guarded(both()))
    return context.record.read_status().attempts


async def next_of(channel, kind):
    while not isinstance(order := await channel.receive(), kind):
        assert order is not None
    return order


async def finish(channel, attempt):
    for report in (Finished(), Exited(0)):
        channel.send(FromRank(0, report, attempt=attempt))
    assert (await next_of(channel, Clear)).attempt == attempt
    channel.send(Cleared(is_clean=True, attempt=attempt))
    await next_of(channel, Leave)


def test_a_message_about_another_attempt_is_ignored(tmp_path):
    async def supervisor(channel, attempt):
        channel.send(FromRank(0, Exited(-signal.SIGKILL), attempt=AttemptId(run=5, number=0)))
        await finish(channel, attempt)

    assert [each.ended_by for each in converse(make_context(tmp_path, nodes=1), supervisor)] == ["completed"]


def test_a_slow_write_does_not_delay_the_order_to_stop(tmp_path, monkeypatch):
    is_writing, may_finish, write = threading.Event(), threading.Event(), RunRecord.write_status

    def write_slowly(record, status):
        if status.attempts[-1].steps:
            is_writing.set()
            assert may_finish.wait(60)
        write(record, status)

    async def supervisor(channel, attempt):
        channel.send(Heartbeat(1, steps=Steps(1, 1, 0, 0, 0, 0), attempt=attempt))
        await asyncio.to_thread(is_writing.wait)
        channel.send(Notice(signal.SIGUSR2))
        await next_of(channel, AskToStop)
        may_finish.set()
        await finish(channel, attempt)

    monkeypatch.setattr(RunRecord, "write_status", write_slowly)
    assert converse(make_context(tmp_path, nodes=1), supervisor)[0].steps.last == 1


def test_the_deadline_counts_from_the_signal_and_ranks_that_will_not_die_are_left(tmp_path):
    context, states = make_context(tmp_path, nodes=1), []
    controller = JobController(context)
    close, asked = controller.close_attempt, []

    def answer_late():
        asked.append(time.monotonic())
        time.sleep(1)
        return JobView("ending", "timeout", kill_wait_s=100)

    async def both():
        leading = tasks.spawn(lead(context, controller))
        channel = await rendezvous.join(context)
        await next_of(channel, Start)
        channel.send(Notice(signal.SIGTERM))
        await next_of(channel, Leave)  # with no answer to Clear
        await leading
        channel.close()

    context.job.view = answer_late
    controller.close_attempt = lambda writer, state: states.append(state) or close(writer, state)
    asyncio.run(tasks.run_guarded(both()))
    assert states[0].job_deadline < asked[0] + 96.5
    assert (states[0].lost, context.record.read_status().attempts[0].ended_by) == ([], "timeout")


def test_a_message_that_cannot_be_decoded_is_an_error_unless_it_was_cut_short(tmp_path):
    async def supervisor(channel, _attempt):
        channel._writer.write(b'{"type": "FromRa' + CUT_SHORT + b'{"type": "Riddle"}\n')

    (attempt,) = converse(make_context(tmp_path, nodes=1), supervisor)
    assert attempt.failure.what.startswith("sent a message that cannot be decoded (Invalid value 'Riddle'")


def test_a_supervisor_of_another_version_is_named(tmp_path):
    context = make_context(tmp_path, nodes=1)

    async def both():
        gathering = asyncio.create_task(rendezvous.ControlServer(context).gather(print))
        while not (leader := endpoint.look_up(context.record.meeting_file("7-0"))):
            await asyncio.sleep(0.01)
        older = Hello(leader.token, node_rank=0, local_id=0, host="node0")
        (await rendezvous._connect(leader.addresses[0], leader.port, older)).close()
        await gathering

    with pytest.raises(StartupError, match="node0 runs another version of hydra-dist-launcher"):
        asyncio.run(both())


def test_an_exception_in_a_background_task_is_not_lost():
    async def crash():
        raise OSError("Too many open files")

    async def wait_for_ever():
        tasks.spawn(crash())
        await asyncio.Event().wait()

    with pytest.raises(OSError, match="Too many open files"):
        asyncio.run(tasks.run_guarded(wait_for_ever()))


def test_a_rung_that_is_told_after_a_crash_does_not_hide_it(tmp_path, monkeypatch):
    async def supervisor(channel, attempt):
        for report in (
            Failed(Failure("node0", "raised ValueError", "exception", 0)),
            Reached(0, 3, 1.0),
            Exited(1),
        ):
            channel.send(FromRank(0, report, attempt=attempt))
        await next_of(channel, Clear)
        channel.send(Cleared(is_clean=True, attempt=attempt))
        await next_of(channel, Leave)

    context = make_context(tmp_path, nodes=1)
    monkeypatch.setattr(type(context), "rungs", Mock(decide=lambda *_: Mock(step=3, stops=True)))
    assert [each.ended_by for each in converse(context, supervisor)] == ["crash"]
