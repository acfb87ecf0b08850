"""Runs side by side on GPUs."""

import os
import signal
import tempfile

import pytest

from support import wait_for
from support.ranks import values_of

RUNS = 24

# The runs in `cfg.waiting` stand still at step 3 of their first attempt, until a notice comes.
APP = """
    import torch
    from support import training
    rt = dist_runtime.init()
    report(x=cfg.x, event="start", attempt=rt.attempt, pid=os.getpid(), sees=torch.cuda.device_count(), gpu=os.environ["CUDA_VISIBLE_DEVICES"])

    def on_step(step, _indices):
        if (step, rt.attempt) == (3, 0) and cfg.x in cfg.waiting:
            report(x=cfg.x, event="waits", pid=os.getpid())
            wait_until(lambda: is_asked_to_stop() or (HERE / "go").exists())

    weights = training.train(on_step, epochs=1 + cfg.x % 4, every_steps=2)
    report(x=cfg.x, event="end")
    return weights
"""


def alone(epochs):
    def train():
        from support import training

        return training.train(epochs=epochs)

    with tempfile.TemporaryDirectory() as folder:
        return values_of(1, folder, train)[0]


@pytest.mark.usefixtures("stand_in")
def test_24_runs_in_two_jobs_go_through_a_preemption_a_killed_rank_and_a_dead_node(own_cluster):
    lab, project = own_cluster("--nodes", "3")
    project.app(APP)
    keys = "gpus_per_node=1 runs_at_once=4 runs_per_gpu=2 runs_per_job=12 partition=grace exclusive=true"
    sweep = project.sweep(keys, f"x=range({RUNS})", "+waiting=[4,5,6,7,8,9,10,11]")
    waiting = project.await_reports(8, event="waits")
    preempted, doomed = sorted({row["host"] for row in waiting})
    victim = next(row for row in waiting if row["host"] == doomed)
    wait_for(lambda: list(project.path.glob(f"sweep/{victim['x']}/checkpoints/step-*")), "a checkpoint")
    lab.on(doomed, "sh", "-c", f"kill -{signal.SIGKILL:d} {victim['pid']}")
    project.await_reports(1, x=victim["x"], event="start", attempt=1)
    lab.preempt(preempted)
    lab.kill_node(doomed)
    wait_for(lambda: "down" in lab.run("sinfo", "-h", "-n", doomed, "-o", "%T"), "SLURM to give the node up")
    lab.start_node(doomed)
    project.write("go", "")
    assert "2 jobs, each with 4 runs at once on 2 GPUs, 2 on each" in sweep.succeeds()

    unbroken = [alone(epochs) for epochs in range(1, 5)]
    assert project.values() == unbroken * (RUNS // 4)
    attempts = [project.status(index).attempts for index in range(RUNS)]
    assert {each.ended_by for of_run in attempts for each in of_run} == {
        "completed",
        "preemption",
        "crash",
        "node_failure",
    }
    assert [[each.ended_by for each in of_run].count("completed") for of_run in attempts] == [1] * RUNS
    starts = project.reports(event="start")
    assert {row["sees"] for row in starts} == {1}
    # An attempt on the dead node has no end, and none starts in its life after it.
    spans = [(attempts[row["x"]][row["attempt"]], row["gpu"]) for row in starts]
    for one, gpu in spans:
        beside = [each for each, its in spans if (each.life, its) == (one.life, gpu)]
        assert sum(each.started <= one.started < (each.ended or 1e99) for each in beside) <= 2


def test_each_run_on_this_machine_sees_only_its_own_gpu(project, gpus):
    project.app("""
        import torch
        report(gpu=os.environ["CUDA_VISIBLE_DEVICES"], count=torch.cuda.device_count())
        total = torch.ones(3, device="cuda").sum().item()
        wait_until(lambda: len(list(HERE.glob("reports/*"))) >= cfg.at_once)
        return total
    """)
    keys = "gpus_per_node=1 runs_at_once=auto runs_per_gpu=2"
    project.sweep(keys, f"x=range({2 * gpus})", f"+at_once={2 * gpus}").succeeds()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    assert sorted((row["gpu"], row["count"]) for row in project.reports()) == sorted(
        (each, 1) for each in visible * 2
    )
    assert project.values() == [3] * 2 * gpus
