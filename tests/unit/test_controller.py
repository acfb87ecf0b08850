"""What the leader does once an attempt has ended, with a stand-in for SLURM."""

import asyncio
import dataclasses
import errno
import os
import signal

import pytest
from msgspec.structs import replace

from dist_runtime.node import aftermath
from dist_runtime.node.leader import controller as controllers
from dist_runtime.node.leader import status_writer
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.loop import lead
from dist_runtime.protocol.rank_messages import Exited, Finished, Saved, Stopped
from dist_runtime.record.folder import RunRecord
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import AtLimit, Cancelled, JobView
from dist_runtime.system import backoff
from support.jobs import FakeClock, make_context, make_queue_context, restarted


def finishes(state):
    for rank in range(2):
        state.hear(rank, f"node{rank}", Finished())


def is_killed(state):
    state.hear(1, "node1", Exited(-signal.SIGKILL))


def loses_a_node(state):
    state.lose("node1", "fell silent")


def has_a_bad_gpu(state):
    state.fail(Failure("node1", "has 1 GPU to use, but it is busy", "gpus"))


def stops_on(number):
    def stop(state):
        state.signalled(number, "node0")
        state.hear(0, "node0", Saved(5))
        state.hear(0, "node0", Stopped())

    return stop


def attempt(controller, *events):
    controller.writers[0].open_attempt()
    state = AttemptState(2)
    for event in events:
        event(state)
    return conclude(controller, state)


def conclude(controller, state):
    """The job's exit status, or None if it stays."""
    controller.close_attempt(controller.writers[0], state)
    return controller.leave() if controller.is_leaving else None


def record(context, index=0):
    status = context.sweep_record.run(index).read_status()
    return status.state, [each.ended_by for each in status.attempts]


REQUEUED = [("carry_on", [], False)]


@pytest.mark.parametrize(
    ("event", "view", "status", "state", "ended_by", "calls"),
    [
        (finishes, JobView("running"), 0, "completed", "completed", []),
        (is_killed, JobView("running"), None, "running", "crash", []),
        (stops_on(signal.SIGUSR2), JobView("running"), 75, "pending", "timeout", REQUEUED),
        (stops_on(signal.SIGTERM), JobView("running", "preemption"), 75, "pending", "preemption", REQUEUED),
        (stops_on(signal.SIGTERM), JobView("requeued"), 75, "pending", "preemption", REQUEUED),
        (stops_on(signal.SIGTERM), JobView("ending", "cancelled"), 75, "cancelled", "cancelled", []),
        (stops_on(signal.SIGINT), JobView("running"), 75, "cancelled", "cancelled", []),
        (loses_a_node, JobView("running"), 75, "pending", "node_failure", [("carry_on", ["node1"], True)]),
        (has_a_bad_gpu, JobView("running"), 75, "pending", "crash", [("carry_on", ["node1"], False)]),
    ],
    ids=[
        "completes",
        "crash",
        "time limit",
        "GraceTime",
        "requeue",
        "scancel",
        "Ctrl-C",
        "lost node",
        "bad GPU",
    ],
)
def test_what_follows_each_event(tmp_path, event, view, status, state, ended_by, calls):
    context = make_context(tmp_path, views=[view])
    assert attempt(JobController(context), event) == status
    assert (record(context), context.job.calls) == ((state, [ended_by]), calls)


def test_the_third_crash_on_a_node_leaves_it(tmp_path):
    controller = JobController(context := make_context(tmp_path))
    assert [attempt(controller, is_killed) for _ in range(3)] == [None, None, os.EX_TEMPFAIL]
    assert context.job.calls == [("carry_on", ["node1"], False)]


def test_the_next_run_starts_in_the_same_job_unless_a_notice_has_come(tmp_path):
    controller = JobController(context := make_context(tmp_path, runs=3))
    assert attempt(controller, finishes) is None
    assert attempt(controller, finishes, lambda state: state.signalled(signal.SIGUSR2, "node0")) == 75
    assert [record(context, index)[0] for index in range(2)] == ["completed", "completed"]
    assert context.job.calls == REQUEUED
    assert [writer.run.index for writer in JobController(context).writers] == [2]


@pytest.mark.parametrize(
    ("next_job", "state", "job_id", "reason"),
    [
        ("8", "pending", "8", "it lost a node"),
        (Cancelled(), "cancelled", "7", "it was cancelled"),
        (SlurmError("Access denied"), "pending", "7", "it could not be requeued: Access denied"),
    ],
    ids=["a successor", "scancel was quicker", "SLURM refuses"],
)
def test_what_slurm_answers_goes_on_record_for_every_run_of_the_job(
    tmp_path, next_job, state, job_id, reason
):
    context = make_context(tmp_path, runs=2, next_job=next_job)
    attempt(JobController(context), loses_a_node)
    first, second = (context.sweep_record.run(index).read_status() for index in range(2))
    assert (first.state, first.job_id, first.reason) == (state, job_id, reason)
    assert (second.state, second.job_id) == (state, job_id)
    assert (("give_way", "8") in context.job.calls) == (job_id == "8")


def test_one_survivor_closes_the_attempt_and_a_leader_that_wakes_does_nothing(tmp_path):
    leader = JobController(context := make_context(tmp_path))
    leader.writers[0].open_attempt()
    for _ in range(2):
        (state := AttemptState(2)).lose("node0", "fell silent")
        JobController(context).take_over(state, is_last=False)
    loses_a_node(state := AttemptState(2))
    assert conclude(leader, state) == os.EX_TEMPFAIL
    assert context.job.calls == [("carry_on", ["node0"], True)]
    assert context.record.read_status().attempts[0].lost_hosts == ["node0"]


def test_the_side_of_a_cut_link_that_cannot_reach_slurm_keeps_asking(tmp_path, monkeypatch):
    monkeypatch.setattr(controllers, "time", clock := FakeClock())
    context = make_context(tmp_path, views=[*[JobView("unknown")] * 20, JobView("ending", "cancelled")])
    attempt(JobController(context), loses_a_node)
    assert (record(context), context.job.calls, clock.now) == (("cancelled", ["cancelled"]), [], 200)


class Disk:
    """Refuses the record's writes until a time of the fake clock."""

    def __init__(self, monkeypatch):
        self.clock, self.full_until = FakeClock(), 0
        for module in (controllers, status_writer, backoff):
            monkeypatch.setattr(module, "time", self.clock)
        for name in ("write_status", "claim_closing"):
            monkeypatch.setattr(RunRecord, name, self._unless_full(getattr(RunRecord, name)))

    def _unless_full(self, write):
        def refusing(*arguments):
            if self.clock.now < self.full_until:
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*arguments)

        return refusing

    def fills_for(self, seconds):
        return lambda _: setattr(self, "full_until", self.clock.now + seconds)


@pytest.mark.parametrize(("event", "state"), [(finishes, "completed"), (stops_on(signal.SIGUSR2), "pending")])
def test_the_record_catches_up_with_a_disk_that_was_full(tmp_path, monkeypatch, event, state):
    context = make_context(tmp_path)
    attempt(JobController(context), event, Disk(monkeypatch).fills_for(30))
    assert record(context)[0] == state


def test_the_requeue_does_not_wait_for_the_disk_past_the_deadline(tmp_path, monkeypatch):
    context, disk = make_context(tmp_path), Disk(monkeypatch)
    events = stops_on(signal.SIGUSR2), disk.fills_for(1000), lambda state: setattr(state, "job_deadline", 20)
    attempt(JobController(context), *events)
    assert (context.job.calls, disk.clock.now < 20) == (REQUEUED, True)


def test_an_exception_while_the_disk_is_full_is_not_the_apps(tmp_path, monkeypatch):
    def raises(state):
        state.fail(Failure("node0", "raised OSError", "exception", 0))

    controller, disk = JobController(context := make_context(tmp_path)), Disk(monkeypatch)
    assert [attempt(controller, raises, disk.fills_for(30)) for _ in range(2)] == [None, None]
    assert attempt(controller, raises) == 1
    assert context.record.read_status().attempts[0].disk_trouble == "No space left on device"


def test_a_disk_that_stays_full_fails_the_job_and_is_named(tmp_path, monkeypatch, caplog):
    controller, disk = JobController(context := make_context(tmp_path)), Disk(monkeypatch)
    disk.full_until = 10**6
    assert asyncio.run(lead(context, controller)) == 1
    assert f"{tmp_path} has not taken a write for 180 s (No space left on device)" in caplog.text


def test_kills_for_memory_blame_no_node(tmp_path):
    def runs_out(state):
        state.hear(1, "node1", Exited(-signal.SIGKILL, ran_out_of_memory=True))

    controller = JobController(context := make_context(tmp_path))
    assert ([attempt(controller, runs_out) for _ in range(4)], context.job.calls) == ([None] * 3 + [1], [])


def test_a_bad_gpu_keeps_the_other_runs_off_unless_every_node_has_one(tmp_path):
    context = make_context(tmp_path)
    attempt(JobController(context), has_a_bad_gpu)
    assert context.sweep_record.bad_nodes() == context.job.others_keep_off == ["node1"]
    for life in range(3):
        context.job.task = dataclasses.replace(context.job.task, life=str(life))
        attempt(JobController(context), lambda state: state.fail(Failure("node0", "has none", "gpus")))
    assert (record(context)[0], context.sweep_record.bad_nodes()) == ("failed", [])


def test_a_run_with_no_room_for_a_successor_is_for_a_later_batch(tmp_path):
    context = make_context(tmp_path, next_job=AtLimit("QOSMaxSubmitJobPerUserLimit"))
    attempt(JobController(context), loses_a_node)
    assert not JobController(context).writers
    later = dataclasses.replace(context, batch=replace(context.batch, number=1))
    later.job.task = dataclasses.replace(later.job.task, job_id="9", life="9-0")
    assert attempt(JobController(later), finishes) == 0
    assert record(context) == ("completed", ["node_failure", "completed"])


@pytest.mark.parametrize(
    ("status", "said", "state", "words", "calls"),
    [
        ("255", "srun: unrecognized option '--nope'", "failed", "unrecognized option '--nope'", []),
        ("1", "srun: error: Invalid job credential", "pending", "Invalid job credential", REQUEUED),
        ("1", "srun: error: node0: task 0: Out Of Memory", "pending", "ran out of memory", REQUEUED),
        ("137", "", "pending", "was killed", [("carry_on", ["node0"], True)]),
    ],
)
def test_what_follows_when_srun_has_failed(tmp_path, status, said, state, words, calls):
    aftermath.close(context := make_context(tmp_path, nodes=1), status, said)
    found = context.record.read_status()
    assert (found.state, words in found.attempts[0].failure.what, context.job.calls) == (state, True, calls)


def test_a_run_that_has_completed_ends_its_job_well_whatever_srun_says(tmp_path):
    attempt(JobController(context := make_context(tmp_path)), finishes)
    assert aftermath.close(context, "1", "task 0: Out Of Memory") == 0


def test_an_attempt_that_an_earlier_life_left_open_blames_no_node_of_this_one(tmp_path):
    JobController(context := make_context(tmp_path, nodes=1)).writers[0].open_attempt()
    context.job.task = dataclasses.replace(context.job.task, life="7-1")
    aftermath.close(context, "1", "srun: error: Unable to confirm allocation")
    assert (record(context), context.job.calls) == (("pending", ["node_failure", "crash"]), REQUEUED)


def test_a_job_that_can_record_nothing_is_not_requeued_for_ever(tmp_path, monkeypatch):
    def full(_folder):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(backoff, "time", FakeClock())
    monkeypatch.setattr(aftermath.disk, "probe", full)
    assert (aftermath.close(context := make_context(tmp_path), "1", ""), context.job.calls) == (1, [])


def test_a_leader_that_had_lost_slurm_too_blames_no_other_node(tmp_path, monkeypatch):
    monkeypatch.setattr(controllers, "time", FakeClock())
    context = make_context(tmp_path, views=[JobView("unknown"), JobView("requeued")])
    attempt(JobController(context), loses_a_node)
    assert (record(context), context.job.calls) == (("pending", ["node_failure"]), REQUEUED)


def test_a_stray_word_in_srun_args_ends_the_run_at_once(tmp_path):
    context = make_context(tmp_path, nodes=1)
    context = dataclasses.replace(context, batch=replace(context.batch, logs=(str(tmp_path), "")))
    (tmp_path / "7_0_log.err").write_text("slurmstepd: error: execve(): local=a: No such file or directory")
    aftermath.close(context, "2", "srun: error: node0: task 0: Exited with exit code 2")
    assert (record(context)[0], context.job.calls) == ("failed", [])
    assert "hydra.launcher.srun_args" in context.record.read_status().attempts[0].failure.what


def begun(context):
    controller = JobController(context)
    controller.begin()
    return controller


@pytest.mark.parametrize("restarts", [1, 3], ids=["the next life", "after two that never began"])
def test_a_life_that_slurm_has_given_up_changes_nothing_more(tmp_path, restarts):
    context = make_context(tmp_path, views=[JobView("requeued")])
    old = begun(context)
    old.writers[0].open_attempt()
    assert attempt(begun(restarted(context, restarts)), finishes) == 0
    assert old.writers[0].is_taken()
    old.writers[0].note(saved_step=3)
    state = AttemptState(2)
    stops_on(signal.SIGTERM)(state)
    assert conclude(old, state) == os.EX_TEMPFAIL
    assert (record(context), context.job.calls) == (("completed", ["node_failure", "completed"]), [])


@pytest.mark.parametrize("has_queue", [False, True])
@pytest.mark.parametrize(
    ("noted", "fails"),
    [
        (lambda life: {}, True),
        (lambda life: {"saved_step": life + 1}, False),
        (lambda life: {"announced_end": "preemption"}, False),
    ],
    ids=["no progress", "progress", "preempted"],
)
def test_a_run_that_takes_its_only_node_down_has_a_budget(tmp_path, has_queue, noted, fails):
    context = make_queue_context(tmp_path, runs=1, slots=1) if has_queue else make_context(tmp_path)
    for life in range(4):
        (writer,) = begun(restarted(context, life)).writers
        writer.open_attempt()
        writer.note(**noted(life))
    last = begun(restarted(context, 4))
    assert bool(last.writers) != fails
    if fails:
        assert (record(context), last.leave()) == (("failed", ["node_failure"] * 4), 1)
        assert "max_restarts=3 is used up" in context.sweep_record.run(0).read_status().reason


@pytest.mark.parametrize("has_queue", [False, True])
def test_a_run_that_was_cancelled_between_two_lives_is_not_left_running(tmp_path, has_queue):
    context = make_queue_context(tmp_path, runs=2, slots=1) if has_queue else make_context(tmp_path, runs=2)
    begun(context).writers[0].open_attempt()
    context.sweep_record.run(0).cancel(0)
    assert [writer.run.index for writer in begun(restarted(context, 1)).writers] == [1]
    assert record(context)[0] == "cancelled"


def test_a_run_that_is_cancelled_during_a_take_over_takes_no_other_with_it(tmp_path):
    context = make_queue_context(tmp_path, runs=2, slots=2)
    controller = begun(context)
    controller.backlog.claim(is_idle=False)
    for slot, writer in enumerate(controller.writers):
        writer.open_attempt(slot)
    context.job.view = lambda: context.sweep_record.run(0).cancel(0) or JobView("running")
    assert aftermath.close(context) == os.EX_TEMPFAIL
    assert [record(context, index)[0] for index in (0, 1)] == ["cancelled", "pending"]


def test_a_queues_job_with_a_failed_run_ends_as_failed(tmp_path):
    context = make_queue_context(tmp_path, runs=1, slots=2)
    controller = begun(context)
    attempt(controller, lambda state: state.fail(Failure("node0", "raised KeyError", "exception", 0)))
    assert (controller.leave(), aftermath.close(context, "1", "srun: error: task 0 exited")) == (1, 1)


def test_a_result_is_on_record_before_slurm_is_asked_about_nodes(tmp_path):
    context, seen = make_context(tmp_path, runs=2, views=[JobView("ending", "timeout")]), []
    context.sweep_record.create()
    context.sweep_record.mark_bad_node("node9")
    context.job.avoidable = lambda nodes, *_: seen.append(record(context)[0]) or nodes
    attempt(begun(context), finishes, lambda state: state.signalled(signal.SIGTERM, "node0"))
    assert seen == ["completed"]


@pytest.mark.parametrize("is_full", [False, True])
def test_a_job_with_time_min_gets_a_successor_only_if_that_can_go_on_record(tmp_path, monkeypatch, is_full):
    context = make_context(tmp_path)
    context = dataclasses.replace(context, batch=replace(context.batch, has_time_min=True))
    controller = JobController(context)
    attempt(controller, stops_on(signal.SIGUSR2), Disk(monkeypatch).fills_for(1000 * is_full))
    assert context.job.calls == [("carry_on", [], not is_full)]


def test_a_survivor_does_not_take_back_a_result_that_is_on_record(tmp_path):
    context = make_context(tmp_path)
    leader = begun(context)
    leader.writers[0].open_attempt()
    (survivor,) = JobController(context).writers
    leader.writers[0].write(state="completed")
    survivor.write(state="pending")
    assert record(context)[0] == "completed"
