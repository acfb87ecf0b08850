"""`stage()` on the lab's disks, where each node has a /var/tmp of its own."""

import os

import psutil
import pytest

from support import wait_for
from support.interruptions import endings
from support.project import NO_TORCH

ON_THE_NODE = {"TMPDIR": "/var/tmp"}


def staged_on(lab, node):
    return lab.on(node, "find", "/var/tmp", "-maxdepth", "1", "-name", "dist-*-stage-*").split()


def test_one_copy_per_node_serves_every_task_attempt_and_run_of_the_job(lab, cluster):
    cluster.write("data/deep/a.txt", "as it was")
    cluster.app("""
        local, attempt = dist_runtime.stage("data") / "deep/a.txt", os.environ["TORCHELASTIC_RESTART_COUNT"]
        report(text=local.read_text(), path=local, made=local.stat().st_ctime_ns)
        wait_until(lambda: len(list(HERE.glob("reports/*"))) >= 4)
        (HERE / "data/deep/a.txt").write_text("changed")
        if (cfg.x, attempt, RANK) == (0, "0", 3):
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    cluster.sweep(f"nodes=2 tasks_per_node=2 runs_per_job=2 {NO_TORCH}", "x=0,1", **ON_THE_NODE).succeeds()
    rows = cluster.reports()
    assert (len(rows), {row["text"] for row in rows}) == (12, {"as it was"})
    copies = {(row["host"], row["path"], row["made"]) for row in rows}
    assert [path.startswith("/var/tmp/") for _, path, _ in copies] == [True, True]
    lab.final_state(cluster.status().job_id)
    assert [staged_on(lab, host) for host, _, _ in copies] == [[], []]


def supervisor_of(cluster):
    (rank,) = (each for each in cluster.processes() if "dist_runtime.worker.main" in " ".join(each.cmdline()))
    return rank.parent().parent()


ENDINGS = {
    "failure": lambda _lab, cluster: cluster.write("fail", ""),
    "scancel": lambda lab, cluster: lab.run("scancel", cluster.status().job_id),
    "preemption": lambda lab, cluster: lab.preempt(cluster.status().attempts[0].hosts[0]),
    "killed supervisor": lambda _lab, cluster: supervisor_of(cluster).kill(),
}
WAITS = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        report(path=dist_runtime.stage("data.bin"))
        wait_for_file("fail")
        raise ValueError
"""


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_copy_goes_however_the_job_ends(lab, cluster, request, ending):
    cluster.write("data.bin", "data")
    cluster.app(WAITS)
    cluster.sweep(NO_TORCH, **ON_THE_NODE)
    (row,) = cluster.await_reports(1)
    assert lab.on(row["host"], "cat", row["path"]) == "data"
    assert not os.path.exists(row["path"])
    ENDINGS[ending](lab, cluster)
    if ending == "killed supervisor" and lab.release == "26.05":
        request.applymarker(pytest.mark.xfail(reason="a known problem in docs/sites.md"))
    wait_for(lambda: not staged_on(lab, row["host"]), "the copy to go", timeout_s=60)


def test_what_a_job_left_when_all_of_it_was_killed_goes_with_the_next_stage(lab, cluster):
    cluster.write("data.bin", "data")
    cluster.app(WAITS.replace('== "0"', '== "0" or dist_runtime.stage("config.yaml") is None'))
    sweep = cluster.sweep(f"nodelist=node01 {NO_TORCH}", **ON_THE_NODE)
    cluster.await_reports(1)
    supervisor = supervisor_of(cluster)
    doomed = [*supervisor.children(recursive=True), supervisor]  # SLURM reaps the rest once that is gone
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            action(process)
    sweep.succeeds()
    assert endings(cluster)[-1] == "completed"
    wait_for(lambda: not staged_on(lab, "node01"), "both copies to go", timeout_s=60)


def test_a_full_disk_is_an_error_before_anything_is_copied(own_cluster):
    lab, project = own_cluster("--nodes", "1")
    lab.on("node01", "sh", "-c", "mkdir /var/tmp/small && mount -t tmpfs -o size=1m none /var/tmp/small")
    project.write("data/big", "x" * 3_000_000)
    project.app("dist_runtime.stage('data')")
    output = project.sweep(f"ranks_per_node=2 {NO_TORCH}", SLURM_TMPDIR="/var/tmp/small").fails()
    assert "data needs 3.0 MB, but /var/tmp/small on node01 has 1.0 MB free" in output
    assert len(project.status().attempts) == 1
