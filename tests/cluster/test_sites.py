"""Limits, containers, dry runs and sweepers."""

import os
import sys

import pytest
from omegaconf import OmegaConf

from support import slow, wait_for
from support.interruptions import TRAINS, assert_each_step_once, endings, unbroken
from support.project import NO_TORCH

COUNTS = "report(x=cfg.x); return cfg.x"
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=3", "x=interval(0,1)"]
# `LARGE_SWEEP=1000` makes it the full size, which takes a quarter of an hour on two cores.
LARGE = int(os.environ.get("LARGE_SWEEP", 0))


@pytest.mark.timeout(400 + 5 * LARGE)
@pytest.mark.parametrize(("most", "runs"), [(101, LARGE)] if LARGE else [(3, 7), slow(0, 2)])
def test_arrays_are_split_at_the_sites_limit(own_cluster, most, runs):
    _, project = own_cluster("--nodes", "2", "--set", f"MaxArraySize={most}")
    project.app(COUNTS)
    project.sweep(f"array_parallelism=10 {NO_TORCH}", f"x=range({runs})").succeeds()
    assert project.values() == sorted(row["x"] for row in project.reports()) == list(range(runs))
    assert len({run["job_id"].partition("_")[0] for run in project.runs()}) == -(-runs // max(most, 1))


def test_runs_are_fed_in_at_a_submit_limit(own_cluster):
    lab, project = own_cluster("--nodes", "2", "--accounting", "--set", "AccountingStorageEnforce=limits,qos")
    lab.limit_submitted_jobs(5)
    project.app("wait_for_file('go'); " + COUNTS)
    output = project.sweep(f"wait=false {NO_TORCH}", "x=range(12)", "hydra.sweep.dir=detached").succeeds()
    assert "7 of the runs are held back by the site's limit QOSMaxSubmitJobPerUserLimit" in output
    assert "dist-sweep resume" in output
    project.cli("cancel", "detached", *range(1, 11)).succeeds()
    wait_for(lambda: len(lab.run("squeue", "-h", "-r").splitlines()) == 1, "the cancelled jobs to end")
    project.write("go", "")
    assert project.cli("resume", "detached", "11", "--wait").process.wait() == 3
    project.sweep(NO_TORCH, "x=range(20,32)").succeeds()
    assert sorted(row["x"] for row in project.reports()) == [0, 11, *range(20, 32)]


def test_one_array_per_shape_and_a_refused_shape_queues_nothing(lab, cluster):
    cluster.app("return os.environ['WORLD_SIZE']", config="{x: 0, n: 1}")
    assert "SLURM refused" in cluster.sweep(f"gpus_per_node=${{n}} device=cpu {NO_TORCH}", "n=1,64").fails()
    assert not lab.run("squeue", "-h")
    cluster.sweep(f"nodes=${{n}} {NO_TORCH}", "x=0,1", "n=1,2").succeeds()
    assert cluster.values() == ["1", "2", "1", "2"]
    assert len({run["job_id"].partition("_")[0] for run in cluster.runs()}) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "hide",
    [
        "for name in squeue scontrol sbatch scancel; do mount --bind /dev/null $(command -v $name); done",
        "mount -t tmpfs tmpfs /etc/slurm; unset SLURM_CONF",
    ],
    ids=["no commands", "no config"],
)
def test_a_container_without_slurm_saves_and_requeues(lab, cluster, hide):
    cluster.app(TRAINS)
    cluster.write(
        "container", f"""#!/bin/sh\nexec unshare --mount sh -c '{hide}; exec "$@"' - "$@" """
    ).chmod(0o755)
    sweep = cluster.sweep(
        "nodes=2 partition=grace", f"hydra.launcher.python='./container {sys.executable}'", "+pauses=[6]"
    )
    cluster.await_reports(2, step=6)
    assert list(cluster.path.glob("sweep/.dist/relay-*"))
    lab.preempt(cluster.status().attempts[0].hosts[0])
    sweep.succeeds()
    logs = cluster.cli("logs").succeeds()
    assert "asking the run to stop at a step boundary within" in logs  # a deadline that only squeue tells
    assert "does not say" not in logs
    assert (cluster.values(), endings(cluster)) == ([unbroken(2)], ["preemption", "completed"])
    assert_each_step_once(cluster, ranks=2, attempts=2)
    lab.final_state(cluster.status().job_id)
    assert not list(cluster.path.glob("sweep/.dist/relay-*"))


def test_a_dry_run(lab, cluster):
    cluster.app(
        "report()", config="x: 1\nout: ${hydra:runtime.output_dir}\ndata: {path: '???', more: [ '${x}' ]}"
    )
    output = cluster.sweep("dry_run=true nodes=${x}", "x=1,2", "data.path=here").succeeds()
    for words in (
        "Run #1 (x=2 data.path=here): 2 nodes x 1 task",
        "#SBATCH --nodes=2",
        "to start at",
        "no problem",
    ):
        assert words in output
    output = cluster.sweep("dry_run=true partition=gpu", "+also=${nothing}").fails()
    for words in ("Run #0: data.path is missing", "also does not resolve", "There is no partition 'gpu'"):
        assert words in output
    assert not lab.run("squeue", "-h")
    assert not (cluster.path / "sweep/.dist").exists()


def test_what_the_partition_never_grants_is_named(own_cluster):
    lab, project = own_cluster("--nodes", "1")
    lab.run("scontrol", "update", "PartitionName=main", "MaxTime=1-01:30:00")
    project.app("pass")
    output = project.sweep("dry_run=true timeout_min=${x}", "x=1530,1531").succeeds()
    assert (
        output.count("Warning")
        == output.count("allows 1530 minutes, so unless your QOS lifts that, these jobs of 1531")
        == 1
    )
    refusal = project.sweep("gpus_per_node=8").fails()
    assert "main: 1 nodes with 32 CPUs" in refusal
    assert "GPUs gpu:4" in refusal
    assert "You can leave" not in refusal
    assert "will never start" in project.sweep("wait=false timeout_min=1531").succeeds()
    assert "cancel them and then resume" in project.cli("resume", "timeout_min=5").succeeds()
    assert "write --set x=5" in project.cli("resume", "x=5").fails()


@pytest.mark.slow
def test_optuna_with_failed_killed_and_requeued_trials(lab, cluster):
    cluster.app("""
        trial, attempt = HydraConfig.get().job.num, int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        report(trial=trial, x=cfg.x)
        assert trial != 0
        if trial == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if (trial, attempt) == (3, 0):
            time.sleep(1000)
        return -10 if trial == 3 else cfg.x
    """)
    assert "needs results" in cluster.sweep("wait=false", *OPTUNA).fails()
    assert not lab.run("squeue", "-h")
    sweep = cluster.sweep(f"max_restarts=1 {NO_TORCH}", *OPTUNA, "hydra.sweeper.max_failure_rate=0.7")
    (trial,) = cluster.await_reports(1, trial=3)
    lab.run("scontrol", "requeue", cluster.status(3).job_id)
    sweep.succeeds()
    best = OmegaConf.load(cluster.path / "sweep/optimization_results.yaml")
    assert (best.best_value, best.best_params.x) == (-10, trial["x"])
    assert cluster.states() == ["failed"] * 2 + ["completed"] * 4


def test_accents_from_a_config_in_an_ascii_locale(cluster):
    cluster.app("pass", config="hydra: {launcher: {setup: [echo café >said]}}")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert r"echo caf\xe9" in cluster.sweep("dry_run=true", **ascii_only).succeeds()
    cluster.sweep(NO_TORCH, **ascii_only).succeeds()
    assert (cluster.path / "said").read_text() == "café\n"
