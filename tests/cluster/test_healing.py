"""Faults that nobody announces, on 2 nodes with 2 ranks each."""

import sys

import pytest

from support import slow
from support.interruptions import TRAINS, endings, unbroken
from support.project import NO_TORCH

TWO_BY_TWO = "nodes=2 ranks_per_node=2"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"

# One run meets them all, one attempt after another: (rank, what it does, the ending, the words on record).
IN_PLACE = [
    (0, KILL, "crash", "was killed by SIGKILL"),
    (3, KILL, "crash", "was killed by SIGKILL"),
    (1, "ctypes.string_at(0)", "crash", "was killed by SIGSEGV"),
    (2, "raise OSError('flaky disk')", "crash", "raised OSError: flaky disk"),
    (1, "time.sleep(1000)", "hang", "is in load_batch, app.py:"),
    (2, "os.kill(os.getpid(), signal.SIGSTOP)", "hang", "is stopped in load_batch"),
]


@pytest.mark.parametrize("faults", [IN_PLACE[:4], IN_PLACE[4:]], ids=["crashes", "hangs"])
def test_a_run_heals_inside_its_allocation(lab, cluster, faults):
    definitions = "".join(
        f"\nif ATTEMPT == {attempt} and RANK == {rank}:\n    def load_batch(): {statement}"
        for attempt, (rank, statement, _, _) in enumerate(faults)
    )
    top = f"""import ctypes
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", -1))
def load_batch(): pass
{definitions}
def fault(rt, step):
    if step == 3 + 2 * ATTEMPT:
        load_batch()
"""
    cluster.app(TRAINS, top=top)
    output = cluster.sweep(f"{TWO_BY_TWO} hang_timeout_s=10", "+every=2").succeeds()
    assert cluster.values() == [unbroken(4)]
    status = cluster.status()
    assert endings(cluster) == [*(ended_by for _, _, ended_by, _ in faults), "completed"]
    for attempt, (rank, _, _, words) in zip(status.attempts, faults, strict=False):
        assert attempt.failure.headline.startswith(f"rank {rank} on {attempt.hosts[rank // 2]} {words}")
        assert attempt.failure.headline in output
    assert lab.job(status.job_id, "RestartCnt") == "0"
    cluster.assert_no_process_left()


def kill_supervisor(lab, node, pid):
    lab.on(node, "sh", "-c", "kill -KILL $(ps -o ppid= $(ps -o ppid= $0))", str(pid))


def cut_link(lab, node, _pid):
    lab.on(node, "ip", "link", "set", "eth0", "down")


def freeze_supervisor(lab, node, pid):
    lab.on(node, "sh", "-c", "kill -STOP $(ps -o ppid= $(ps -o ppid= $0))", str(pid))


@pytest.mark.parametrize(
    ("harm", "node"),
    [
        slow(kill_supervisor, 0),
        (kill_supervisor, 1),
        (cut_link, 0),
        slow(cut_link, 1),
        slow(freeze_supervisor, 0),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_lost_node_is_left_behind_without_waiting_for_slurm(own_cluster, harm, node):
    lab, project = own_cluster("--set", "SlurmdTimeout=300")
    project.app(TRAINS)
    sweep = project.sweep(f"{TWO_BY_TWO} exclude=node04", "+pauses=[6]", "+every=4")
    victim = project.await_reports(4, step=6)[2 * node]
    harm(lab, victim["host"], victim["pid"])
    sweep.succeeds()
    assert project.values() == [unbroken(4)]
    assert endings(project) == ["node_failure", "completed"]
    lost, then = project.status().attempts
    assert (lost.failure.host, lost.lost_hosts) == (victim["host"], [victim["host"]])
    assert not {victim["host"], "node04"} & set(then.hosts)
    assert sorted(lab.excluded(then.job_id)) == [victim["host"], "node04"]
    assert "down" not in lab.run("sinfo", "-h", "-o", "%T")


def test_a_run_whose_only_supervisor_is_killed_goes_on(cluster):
    cluster.app("""
        import psutil
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            psutil.Process().parents()[1].kill()
            time.sleep(1000)
    """)
    cluster.sweep(NO_TORCH).succeeds()
    assert endings(cluster) == ["node_failure", "completed"]


SICK_NODE = f"""
    if socket.gethostname() == "node01":
        {KILL}
    return socket.gethostname()
"""


def test_a_node_with_repeated_crashes_is_left_behind(cluster):
    cluster.app(SICK_NODE)
    cluster.sweep(f"exclude=[node02,node03] {NO_TORCH}").succeeds()
    assert [attempt.hosts for attempt in cluster.status().attempts] == [["node01"]] * 3 + [["node04"]]


@pytest.mark.parametrize("keys", ["nodelist=node01", slow("nodes=4")])
def test_a_node_that_the_job_cannot_do_without_is_not_excluded(lab, cluster, keys):
    cluster.app(SICK_NODE)
    assert "max_restarts=3 is used up" in cluster.sweep(f"{keys} {NO_TORCH}").fails()
    assert endings(cluster) == ["crash"] * 4
    assert lab.job(cluster.status().job_id, "RestartCnt") == "0"


def test_a_node_on_which_python_does_not_start_is_left_behind(cluster):
    cluster.app("pass")
    cluster.write("python.sh", f'#!/bin/sh\n[ "$(hostname)" != node02 ] && exec {sys.executable} "$@"').chmod(
        0o755
    )
    assert "on node02 never arrived" in cluster.sweep(f"nodes=2 python=./python.sh {NO_TORCH}").succeeds()
    assert ["node02" in attempt.hosts for attempt in cluster.status().attempts] == [True, False]


def test_a_first_node_on_which_the_supervisor_raises_is_left_behind(lab, cluster):
    cluster.app("return socket.gethostname()")
    lab.on("node01", "mount", "-o", "remount,ro", "/dev/shm")
    try:
        assert "Read-only file system" in cluster.sweep(NO_TORCH).succeeds()
    finally:
        lab.on("node01", "mount", "-o", "remount,rw", "/dev/shm")
    assert (endings(cluster), cluster.values()) == (["node_failure", "completed"], ["node02"])
