"""Time limits, preemption, requeueing and cancelling, as SLURM really does them."""

import sys

import pytest

from support import slow, wait_for
from support.interruptions import TRAINS, assert_each_step_once, endings, unbroken
from support.project import NO_TORCH

TWO_BY_TWO = "nodes=2 ranks_per_node=2"

# It never reaches a step boundary, and finishes in its second attempt.
SLEEPS_ONCE = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    report(x=cfg.x, attempt=attempt)
    if attempt == 0:
        wait_for_file("go")
    return attempt
"""


def preempt(lab, status):
    lab.preempt(status.attempts[-1].hosts[-1])


def requeue(lab, status):
    lab.run("scontrol", "requeue", status.job_id)


@pytest.mark.parametrize(
    ("keys", "event", "ended_by"),
    [
        ("timeout_min=2 signal_delay_s=55", lambda *_: None, "timeout"),
        ("partition=grace", preempt, "preemption"),
        ("partition=main", preempt, "preemption"),
        slow("", requeue, "preemption"),
    ],
    ids=["time limit", "GraceTime", "no GraceTime", "scontrol requeue"],
)
def test_a_warned_run_redoes_no_step_and_ends_with_the_same_weights(lab, cluster, keys, event, ended_by):
    cluster.app(TRAINS)
    sweep = cluster.sweep(f"{TWO_BY_TWO} {keys}", "+pauses=[6]", "+every=4")
    cluster.await_reports(4, step=6)
    event(lab, cluster.status())
    sweep.succeeds()
    assert cluster.values() == [unbroken(4)]
    *interrupted, last = endings(cluster)  # on a slow machine, the second job reaches the limit too
    assert (set(interrupted), last) == ({ended_by}, "completed")
    assert lab.final_state(cluster.status().job_id) == "COMPLETED"
    assert_each_step_once(cluster, ranks=4, attempts=len(interrupted) + 1)


@pytest.mark.parametrize("node", [0, slow(1)], ids=["first", "second"])
def test_a_dead_node_costs_the_steps_since_the_last_save(own_cluster, node):
    lab, project = own_cluster("--nodes", "3")
    project.app(TRAINS)
    sweep = project.sweep("nodes=2 gpus_per_node=2 device=cpu", "+pauses=[6]", "+every=4")
    project.await_reports(4, step=6)
    wait_for(lambda: project.status().attempts[0].saved_step == 4, "the periodic save")
    dead = project.status().attempts[0].hosts[node]
    lab.kill_node(dead)
    project.write("go-6", "")
    sweep.succeeds()
    assert project.values() == [unbroken(4)]
    assert endings(project)[0] == "node_failure"
    assert project.status().attempts[0].failure.host == dead
    assert [row["step"] for row in project.reports(rank=0, done=False)] == [*range(1, 7), *range(5, 13)]
    assert lab.final_state(project.status().job_id) == "COMPLETED"
    lab.run("srun", "--immediate=60", "--nodes=2", "--gres=gpu:4", "true")  # no GPU was leaked


def test_scancel_saves_and_stays_cancelled(lab, cluster):
    cluster.app(TRAINS)
    sweep = cluster.sweep("nodes=2", "+pauses=[6]")
    cluster.await_reports(2, step=6)
    lab.run("scancel", cluster.status().job_id)
    assert "Run #0 cancelled" in sweep.fails()
    assert lab.final_state(cluster.status().job_id) == "CANCELLED"
    assert [path.name for path in cluster.path.glob("sweep/0/checkpoints/*")] == ["step-000000006"]


def test_scancel_during_the_grace_time_wins(lab, cluster):
    cluster.app(SLEEPS_ONCE)
    sweep = cluster.sweep(f"partition=grace {NO_TORCH}")
    cluster.await_reports(1)
    job_id = cluster.status().job_id
    preempt(lab, cluster.status())
    stamp = wait_for(
        lambda: lab.job(job_id, "PreemptTime").replace("N/A", "").replace("None", ""), "the preemption"
    )
    wait_for(lambda: lab.run("date", "+%FT%T") > stamp, "a later second")
    lab.run("scancel", job_id)
    sweep.fails()
    assert (lab.final_state(job_id), endings(cluster)) == ("CANCELLED", ["cancelled"])


@pytest.mark.slow
def test_an_app_with_no_step_boundary_is_requeued_before_the_deadline_within_its_budget(lab, cluster):
    cluster.app(SLEEPS_ONCE, config="x: null")
    keys = f"timeout_min=1 max_num_timeout=${{x}} {NO_TORCH}"
    output = cluster.sweep(keys, "x=null,0,1").fails()
    assert [endings(cluster, index) for index in range(3)] == [
        ["timeout"],
        ["timeout"],
        ["timeout", "completed"],
    ]
    assert "has reported no checkpoint, so another attempt might only repeat this one" in output
    assert "max_num_timeout=0 is used up" in output
    assert "--signal=USR2@15" in (cluster.path / "sweep/.dist/batches/0.sh").read_text()


@pytest.mark.slow
def test_requeueing_the_last_array_element_leaves_its_sibling_alone(lab, cluster):
    cluster.app(SLEEPS_ONCE)
    sweep = cluster.sweep(f"partition=grace exclusive=true {NO_TORCH}", "x=0,1")
    cluster.await_reports(2)
    preempt(lab, cluster.status(1))
    cluster.await_reports(1, x=1, attempt=1)
    cluster.write("go", "")
    sweep.succeeds()
    assert cluster.values() == [0, 1]


def test_a_finished_run_is_never_run_twice(lab, cluster):
    cluster.app("report()")
    cluster.sweep(NO_TORCH).succeeds()
    job_id = cluster.status().job_id
    lab.final_state(job_id)
    lab.run("scontrol", "requeue", job_id)
    assert (lab.final_state(job_id), lab.job(job_id, "RestartCnt")) == ("COMPLETED", "1")
    assert len(cluster.reports()) == 1


@pytest.mark.parametrize(
    ("rule", "keys", "runs"),
    [
        (
            "PreemptMode=REQUEUE",
            ["hydra.launcher.partition=grace", "+hydra.launcher.additional_parameters.no-requeue=true"],
            "x=0",
        ),
        ("PreemptMode=CANCEL", [], "x=0,1"),
    ],
    ids=["requeue forbidden", "preempts by cancelling"],
)
def test_where_a_job_cannot_be_requeued_a_successor_goes_on(own_cluster, rule, keys, runs):
    lab, project = own_cluster("--nodes", "2", "--set", rule)
    project.app(SLEEPS_ONCE)
    sweep = project.sweep(f"exclusive=true {NO_TORCH}", *keys, runs)
    count = len(runs.split(","))
    project.await_reports(count)
    preempt(lab, project.status(count - 1))
    project.await_reports(1, attempt=1)
    project.write("go", "")
    sweep.succeeds()
    assert project.values() == [0, 1][-count:]
    first, second = project.status(count - 1).attempts
    assert (first.ended_by, first.job_id != second.job_id) == ("preemption", True)


@pytest.mark.slow
def test_sigterm_under_plain_srun(lab, cluster):
    cluster.app(TRAINS)
    srun = ["srun", "-N2", "-J", "plain", sys.executable, "app.py", "hydra.run.dir=run"]
    command = cluster.start(*srun, "+pauses=[3]")
    cluster.await_reports(2, step=3)
    lab.run("scancel", "--signal=TERM", lab.run("squeue", "-h", "-n", "plain", "-o", "%i"))
    command.fails()
    assert command.process.returncode == 75
    assert [path.name for path in cluster.path.glob("run/checkpoints/*")] == ["step-000000003"]


@pytest.mark.slow
def test_a_requeue_outlasts_an_outage_of_the_controller(lab, cluster):
    cluster.app(SLEEPS_ONCE)
    real = lab.run("sh", "-c", "command -v scontrol")
    outage = "touch tried; echo Unable to contact slurm controller >&2; exit 1"
    cluster.write("bin/scontrol", f'#!/bin/sh\n[ -e tried ] || {{ {outage}; }}\nexec {real} "$@"').chmod(
        0o755
    )
    path = f"{cluster.path}/bin:{cluster.env['PATH']}"
    sweep = cluster.sweep(f"partition=grace {NO_TORCH}", PATH=path)
    cluster.await_reports(1)
    preempt(lab, cluster.status())
    sweep.succeeds()
    assert ((cluster.path / "tried").exists(), cluster.values()) == (True, [1])
