"""What the leader does once an attempt has ended, with a stand-in for SLURM."""

import os
import signal

import pytest

from dist_runtime.node.leader import controller as controllers
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.protocol.rank_messages import Exited, Finished, Saved, Stopped
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.interface import Cancelled, JobView
from support.jobs import FakeClock, make_context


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
    return controller.conclude(state)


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
    assert leader.conclude(state) == os.EX_TEMPFAIL
    assert context.job.calls == [("carry_on", ["node0"], True)]
    assert context.record.read_status().attempts[0].lost_hosts == ["node0"]


def test_the_side_of_a_cut_link_that_cannot_reach_slurm_keeps_asking(tmp_path, monkeypatch):
    monkeypatch.setattr(controllers, "time", clock := FakeClock())
    context = make_context(tmp_path, views=[*[JobView("unknown")] * 20, JobView("ending", "cancelled")])
    attempt(JobController(context), loses_a_node)
    assert (record(context), context.job.calls, clock.now) == (("cancelled", ["cancelled"]), [], 100)
