"""Real NCCL between two nodes of the SLURM lab. They share one GPU, and talk through the lab's network."""

import pytest

from support.interruptions import TRAINS, endings, fault_once, preempt_run_1

pytestmark = pytest.mark.usefixtures("real_gpu")

TWO_NODES = "nodes=2 gpus_per_node=1"

APPS = {
    "ddp": ("torch", "training.train(lambda step, _: on_step(step), every_steps=4)"),
    "fsdp": ("torch", "training.train(lambda step, _: on_step(step), wrap=training.fsdp, every_steps=4)"),
    "lightning": ("lightning", "lightning_training.train(on_step, every_steps=4)"),
    "transformers": ("transformers", "transformers_training.train(on_step, every_steps=4)"),
}


@pytest.mark.parametrize(("package", "call"), APPS.values(), ids=APPS)
def test_a_preemption_and_a_killed_rank_change_no_weight(own_cluster, package, call):
    pytest.importorskip(package)
    lab, project = own_cluster("--gpus", "1")
    app = f"""
    from support import {call.partition(".")[0]}
    return {call}
    """
    preempt_run_1(lab, project, app, TWO_NODES)
    assert endings(project, 1) == ["preemption", "crash", "completed"]


def test_a_hang_is_blamed_on_the_rank_that_did_not_join(own_cluster):
    _, project = own_cluster("--gpus", "1")
    project.app(TRAINS, top=fault_once("time.sleep(1000)", rank=1))
    project.sweep(f"{TWO_NODES} hang_timeout_s=15", "+every=4", "+workers=0").succeeds()
    failure = project.status().attempts[0].failure
    assert (endings(project), failure.rank) == (["hang", "completed"], 1)
    assert "is in load_batch" in failure.what
    assert "has not joined" in failure.what


def test_a_run_outlives_a_node_that_dies_in_a_collective(own_cluster):
    lab, project = own_cluster("--gpus", "1")
    project.app(TRAINS)
    sweep = project.sweep(f"{TWO_NODES} runs_per_job=2", "x=0,1", "+every=4", "+workers=0", "+pauses=[6]")
    doomed = project.await_reports(2, step=6)[1]["host"]
    lab.kill_node(doomed)
    project.write("go-6", "")
    sweep.succeeds()
    assert endings(project) == ["node_failure", "completed"]
    interrupted, unbroken = project.values()
    assert interrupted == unbroken is not None
