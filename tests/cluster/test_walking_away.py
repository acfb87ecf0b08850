"""Detaching, coming back, cancelling and resuming."""

import signal
import sys

import pexpect
import pytest

from support import slow, wait_for
from support.interruptions import TRAINS, endings, unbroken
from support.project import NO_TORCH

HELD = "+hydra.launcher.additional_parameters.hold=true"
COUNTS = "report(x=cfg.x); return cfg.x"


def test_detach_edit_preempt_fail_resume(lab, cluster):
    cluster.app(
        TRAINS,
        top="def fault(rt, step):\n    assert step < 9 or rt.output_dir.name != '1' or (HERE / 'mended').exists()",
    )
    keys = "wait=false partition=grace exclusive=true max_restarts=0"
    output = cluster.sweep(keys, "x=0,1", "+pauses=[6]", "+every=8", HELD).succeeds()
    job = cluster.runs()[0]["job_id"].partition("_")[0]
    assert f"The jobs ({job}) go on" in output
    assert "dist-sweep wait" in output
    cluster.app("return 'edited'", config="broken: [")
    lab.run("scontrol", "release", job)
    waiting = cluster.cli("wait")
    cluster.await_reports(2, step=6)
    lab.preempt(cluster.status(0).attempts[0].hosts[0])
    wait_for(lambda: cluster.status(0).attempts[0].ended_by, "the preemption")
    cluster.write("go-6", "")
    assert "Run #1 failed" in waiting.fails()
    assert cluster.states() == ["completed", "failed"]
    cluster.write("mended", "")
    cluster.cli("resume", "partition=main", "additional_parameters.hold=null", "--wait").succeeds()
    assert [run["result"] for run in cluster.runs()] == [unbroken(1)] * 2
    assert [endings(cluster, index) for index in (0, 1)] == [
        ["preemption", "completed"],
        ["crash", "completed"],
    ]
    assert [row["step"] for row in cluster.reports(x=0)] == list(range(1, 13))
    assert [row["step"] for row in cluster.reports(x=1)] == [*range(1, 10), *range(9, 13)]
    assert lab.job(cluster.status(1).job_id, "Partition") == "main"


def test_cancel_is_for_good_and_resume_never_doubles_a_live_run(lab, cluster):
    cluster.app("report(x=cfg.x); print('hello'); wait_for_file('go')")
    cluster.sweep(f"wait=false array_parallelism=2 {NO_TORCH}", "x=0,1,2").succeeds()
    waiting = cluster.cli("wait")
    cluster.await_reports(2)
    assert [(run["state"], run["reason"]) for run in cluster.runs()][2] == ("pending", "JobArrayTaskLimit")
    assert "Nothing to resume" in cluster.cli("resume").succeeds()
    assert "hello" in cluster.cli("logs", "0").succeeds()
    cluster.cli("cancel", "1", "2").succeeds()
    wait_for(lambda: cluster.states() == ["running", "cancelled", "cancelled"], "the cancellation")
    lab.final_state(job_id := cluster.status(1).job_id)
    lab.run("scontrol", "requeue", job_id)
    cluster.write("go", "")
    assert waiting.process.wait() == 3
    lab.final_state(job_id)
    assert sorted(row["x"] for row in cluster.reports()) == [0, 1]
    for rival in [cluster.cli("resume") for _ in range(2)]:
        rival.process.wait()
    cluster.cli("wait").succeeds()
    assert sorted(row["x"] for row in cluster.reports()) == [0, 1, 1, 2]


def wrap_sbatch(cluster, lab, lines):
    """The PATH on which sbatch runs these lines. `real` submits."""
    real = lab.run("sh", "-c", "command -v sbatch")
    cluster.write(
        "bin/sbatch", f'#!/bin/bash\nreal() {{ {real} "${{arguments[@]}}"; }}\narguments=("$@")\n{lines}'
    ).chmod(0o755)
    return f"{cluster.path}/bin:{cluster.env['PATH']}"


@pytest.mark.parametrize(
    "lines", [slow("kill -KILL $PPID"), "real; kill -KILL $PPID"], ids=["before sbatch", "after sbatch"]
)
def test_a_kill_in_mid_submission_leaves_no_orphan_and_no_duplicate(lab, cluster, lines):
    cluster.app("wait_for_file('go'); " + COUNTS)
    cluster.sweep(NO_TORCH, "x=0,1", PATH=wrap_sbatch(cluster, lab, lines)).fails()
    assert [run["job_id"] is not None for run in cluster.runs()] == [lines.startswith("real")] * 2
    cluster.cli("resume").succeeds()
    assert len(lab.run("squeue", "-h", "-r").splitlines()) == 2
    cluster.write("go", "")
    cluster.cli("wait").succeeds()
    assert sorted(row["x"] for row in cluster.reports()) == [0, 1]


@pytest.mark.parametrize("first", [slow("true"), "real"], ids=["the job was lost", "the job exists"])
def test_a_transient_error_is_retried_without_submitting_twice(lab, cluster, first):
    cluster.app(COUNTS)
    lines = f"[ -e tried ] && {{ real; exit; }}; touch tried; {first} >/dev/null; echo Socket timed out on send/recv operation >&2; exit 1"
    cluster.sweep(f"name={first} {NO_TORCH}", "x=5", PATH=wrap_sbatch(cluster, lab, lines)).succeeds()
    assert cluster.values() == [5]
    assert len(lab.run("squeue", "-h", "-t", "all", "-n", first).splitlines()) == 1


def test_a_batch_that_slurm_took_twice_runs_once(lab, cluster):
    cluster.app(COUNTS)
    cluster.sweep(NO_TORCH, "x=0,1", PATH=wrap_sbatch(cluster, lab, "real; real")).succeeds()
    wait_for(lambda: not lab.run("squeue", "-h"), "both to end")
    assert sorted(row["x"] for row in cluster.reports()) == [0, 1]


def test_the_live_table_and_a_lost_connection(lab, cluster):
    cluster.app("assert cfg.x == 0, 'bad [x]'; wait_for_file('go')")
    words = [*cluster.prefix, sys.executable, "app.py", *cluster.sweep_arguments(NO_TORCH, "x=0,1")]
    env = cluster.env | {"TERM": "xterm"}
    with pexpect.spawn(
        words[0], words[1:], cwd=cluster.path, env=env, timeout=120, dimensions=(30, 150)
    ) as terminal:
        terminal.expect_exact("come back with")
        terminal.expect_exact("AssertionError: bad [x]")
        terminal.expect(r"overrides[\s\S]*x=0[^\n]*running[^\n]*node0[\s\S]*1 running, 1 failed")
        cluster.launcher_process().send_signal(signal.SIGHUP)
        terminal.expect_exact("dist-sweep cancel")
    cluster.write("go", "")
    cluster.cli("wait").fails()
    assert cluster.states() == ["completed", "failed"]


@pytest.mark.slow
def test_packed_runs_skip_what_is_done_after_a_requeue(lab, cluster):
    cluster.app("""
        report(x=cfg.x, job=os.environ["SLURM_JOB_ID"])
        print("this is", cfg.x)
        assert cfg.x != 0
        if (cfg.x, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (2, "0"):
            time.sleep(1000)
    """)
    sweep = cluster.sweep(f"nodes=2 runs_per_job=5 {NO_TORCH}", "x=0,1,2,3,4")
    cluster.await_reports(2, x=2)
    cluster.cli("cancel", "3").succeeds()
    lab.run("scontrol", "requeue", cluster.status(2).job_id)
    sweep.fails()
    assert cluster.states() == ["failed", "completed", "completed", "cancelled", "completed"]
    assert [row["x"] for row in cluster.reports(rank=0) if row["x"]] == [1, 2, 2, 4]
    assert len({row["job"] for row in cluster.reports()}) == 1
    assert cluster.cli("logs", "1").succeeds().count("this is") == 1


def test_doctor(cluster):
    output = cluster.cli("doctor").succeeds()
    for words in (
        "preempted by REQUEUE with 20 s of notice",
        "up to 1001 jobs",
        "nothing needs sacct",
        "works: 2 ranks on node01, node02",
        "the job was warned, saved, was requeued and went on",
    ):
        assert words in output
    assert not list(cluster.path.glob("dist-doctor-*"))


@pytest.mark.slow
def test_doctor_with_keys_and_a_preset_that_do_not_work(cluster):
    assert "cannot start this Python" in cluster.cli("doctor", "python=/no/such/python").fails()
    preset = cluster.write("conf/hydra/launcher/mine.yaml", "{defaults: [dist_slurm], partition: gpu}")
    assert "one of: main, grace, urgent" in cluster.cli("doctor", "--preset", preset).fails()
    assert len(list(cluster.path.glob("dist-doctor-*"))) == 1


@pytest.mark.slow
def test_a_packed_job_leaves_a_run_alone_that_was_resumed_elsewhere(lab, cluster):
    cluster.app("report(); cfg.x or time.sleep(1000); return cfg.x")
    cluster.sweep(f"wait=false runs_per_job=2 {NO_TORCH}", "x=0,1").succeeds()
    wait_for(cluster.reports, "the first run")
    cluster.cli("cancel", "1").succeeds()
    cluster.cli("resume", "1").succeeds()
    wait_for(lambda: cluster.states() == ["running", "completed"], "the second job")
    lab.run("scancel", cluster.status(0).job_id)
    lab.final_state(cluster.status(0).job_id)
    assert [(run["state"], run["result"]) for run in cluster.runs()] == [
        ("cancelled", None),
        ("completed", 1),
    ]


@pytest.mark.slow
def test_resume_during_a_killed_launchers_slow_sbatch_doubles_nothing(lab, cluster):
    cluster.app("report(); wait_for_file('go')")
    lines = "kill -KILL $PPID; until [ -e resumed ]; do sleep 0.1; done; real >second; touch sent"
    cluster.sweep(NO_TORCH, PATH=wrap_sbatch(cluster, lab, lines)).fails()
    cluster.cli("resume").succeeds()
    wait_for(cluster.reports, "the resumed run")
    cluster.write("resumed", "")
    wait_for((cluster.path / "sent").exists, "the late job")
    lab.final_state((cluster.path / "second").read_text().strip())
    cluster.write("go", "")
    cluster.cli("wait").succeeds()
    assert len(cluster.reports()) == 1


@pytest.mark.slow
def test_resume_waits_for_a_run_that_cancel_is_still_stopping(cluster):
    cluster.app("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            dist_runtime.should_stop()
            report()
            wait_until(dist_runtime.should_stop)
            wait_for_file("saved")
        return 7
    """)
    cluster.sweep("wait=false").succeeds()
    wait_for(cluster.reports, "the run to listen")
    cluster.cli("cancel").succeeds()
    resume = cluster.cli("resume", "--wait")
    wait_for(lambda: "Waiting for cancelled runs" in resume.output, "resume to wait")
    cluster.write("saved", "")
    resume.succeeds()
    assert [run["result"] for run in cluster.runs()] == [7]
