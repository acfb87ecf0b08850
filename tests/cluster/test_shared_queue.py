"""Jobs that take their runs from one queue."""

import pytest

from support import wait_for
from support.project import NO_TORCH

WAITS_ONCE = """
    report(x=cfg.x, job=os.environ["SLURM_ARRAY_TASK_ID"])
    if cfg.x in cfg.waiting and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        wait_for_file("go")
    return cfg.x
"""


def test_a_job_that_is_stuck_in_the_queue_holds_up_nothing_and_is_cancelled(lab, cluster):
    cluster.app(WAITS_ONCE)
    keys = f"runs_at_once=2 runs_per_job=3 array_parallelism=1 cpus_per_task=2 {NO_TORCH}"
    sweep = cluster.sweep(keys, "x=range(6)", "+waiting=[0]")
    cluster.await_reports(6)
    array = cluster.status(0).job_id.partition("_")[0]
    assert lab.job(f"{array}_0", "NumCPUs") == "4"
    wait_for(
        lambda: lab.run("squeue", "-h", "-r", "-o", "%i").split() == [f"{array}_0"], "the other job to go"
    )
    cluster.write("go", "")
    assert "2 jobs, each with 2 runs at once" in sweep.succeeds()
    assert (cluster.values(), {row["job"] for row in cluster.reports()}) == (list(range(6)), {"0"})
    assert lab.final_state(f"{array}_0") == "COMPLETED"


def test_slots_that_fit_no_node_are_refused(lab, cluster):
    cluster.app("pass")
    refusal = cluster.sweep("runs_at_once=5 gpus_per_node=1", "x=range(10)").fails()
    assert "The site has:" in refusal
    assert "5 runs (hydra.launcher.runs_at_once)" in refusal
    assert not lab.run("squeue", "-h")


@pytest.mark.slow
def test_the_runs_of_a_job_that_dies_for_good_come_free(own_cluster):
    lab, project = own_cluster("--nodes", "2", "--set", "JobRequeue=0")
    project.app(WAITS_ONCE)
    keys = f"runs_at_once=2 exclusive=true {NO_TORCH}"
    sweep = project.sweep(
        keys, "x=range(4)", "+waiting=[0,1,2,3]", "+hydra.launcher.additional_parameters.no-requeue=true"
    )
    project.await_reports(4)
    dead = project.status(0)
    lab.kill_node(dead.attempts[0].hosts[0])
    assert lab.final_state(dead.job_id) == "NODE_FAIL"
    project.write("go", "")
    sweep.succeeds()
    assert project.values() == [0, 1, 2, 3]
    assert sorted(len(run["attempts"]) for run in project.runs()) == [1, 1, 2, 2]
