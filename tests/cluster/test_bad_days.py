"""A site's passing troubles end no run, and are blamed on nothing else."""

import sys
import time

import pytest

from support import slow, wait_for
from support.disks import full, small_disk, unwritable
from support.interruptions import TRAINS, assert_each_step_once, endings, unbroken
from support.lab import CAN_LIMIT_MEMORY
from support.project import NO_TORCH

# It waits in its first attempt, and saves at a warning.
PAUSES_ONCE = """
    checkpoints = dist_runtime.Checkpointer({"stats": {}})
    for step in checkpoints.steps(10**6 if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" else 0):
        if step == 1:
            report()
        time.sleep(0.1)
    return os.environ.get("SLURM_CPUS_ON_NODE")
"""


def warn(lab, project):
    lab.run("scancel", "--signal=USR2", project.status().job_id)


def logged(project, words):
    return any(words in path.read_text() for path in project.path.glob("sweep/.submitit/*/*_log.*"))


@pytest.mark.slow
def test_the_controller_is_down_at_the_time_limit(own_cluster):
    lab, project = own_cluster("--nodes", "2", "--set", "SlurmdTimeout=300")
    project.app(TRAINS)
    sweep = project.sweep("nodes=2", "+pauses=[6]")
    first = project.await_reports(2, step=6)[0]
    lab.run("scontrol", "shutdown", "slurmctld")
    lab.on(first["host"], "sh", "-c", "kill -USR2 $(ps -o ppid= $(ps -o ppid= $0))", str(first["pid"]))
    wait_for(lambda: logged(project, "Trying again until SLURM answers"), "a failed requeue")
    lab.run("slurmctld")
    sweep.succeeds()
    assert (project.values(), endings(project)) == ([unbroken(2)], ["timeout", "completed"])


@pytest.mark.parametrize("trouble", [full, slow(unwritable)])
def test_training_goes_on_while_the_sweep_folder_refuses_and_the_stop_waits_for_it(
    own_cluster, tmp_path, trouble
):
    with small_disk(tmp_path / "sweep") as folder:
        lab, project = own_cluster("--nodes", "2")
        project.app(TRAINS, top="def fault(rt, step): print('step' * 2000)")
        sweep = project.sweep("nodes=2", "+pauses=[2,9]", "+every=2")
        project.await_reports(2, step=2)
        with trouble(folder):
            project.write("go-2", "")
            project.await_reports(2, step=9)
            warn(lab, project)
            time.sleep(10)  # the length of the trouble
        sweep.succeeds()
        assert (project.values(), endings(project)) == ([unbroken(2)], ["timeout", "completed"])
        assert_each_step_once(project, ranks=2, attempts=2)


@pytest.mark.slow
def test_the_launcher_sees_the_record_through_stale_caches(own_cluster, tmp_path):
    lab, project = own_cluster("--nodes", "1")
    project.app("return 5")
    # Only the login node's mount is replaced, so the node's writes go past its caches.
    if "libfuse.so.2" not in lab.run("ldd", "/usr/bin/bindfs"):
        pytest.skip("a bindfs for FUSE 3 stops answering when it is mounted over its own source")
    options = "nonempty,attr_timeout=30,entry_timeout=30,negative_timeout=30"
    lab.run("bindfs", "-o", options, str(tmp_path), str(tmp_path))
    project.sweep(NO_TORCH, "x=1,2").succeeds()
    assert project.values() == [5, 5]


@pytest.mark.slow
def test_a_job_that_a_failed_prolog_has_held_is_released(own_cluster, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text(f"#!/bin/sh\n! mkdir {tmp_path}/failed-once\n")
    prolog.chmod(0o755)
    _, project = own_cluster("--nodes", "2", "--set", f"Prolog={prolog}")
    project.app("return 5")
    project.sweep(f"wait=false {NO_TORCH}").succeeds()
    wait_for(lambda: "scontrol release 1" in project.cli("status").succeeds(), "the hold")
    assert "Releasing job 1" in project.cli("wait").succeeds()


@pytest.mark.slow
def test_at_a_submit_limit_a_run_is_submitted_again_and_off_its_bad_node(own_cluster):
    lab, project = own_cluster("--nodes", "2", "--accounting", "--set", "AccountingStorageEnforce=limits,qos")
    lab.limit_submitted_jobs(1)
    project.app(PAUSES_ONCE)
    sweep = project.sweep("", "+hydra.launcher.additional_parameters.no-requeue=true")
    project.await_reports(1)
    warn(lab, project)
    sweep.succeeds()
    assert endings(project) == ["timeout", "completed"]
    project.app("socket.gethostname() != 'node01' or os.kill(os.getpid(), signal.SIGKILL)")
    wait_for(lambda: not lab.run("squeue", "-h"), "the queue to empty")
    project.sweep(NO_TORCH, "hydra.sweep.dir=crashes").succeeds()
    assert [each.hosts for each in project.status(sweep="crashes").attempts] == [["node01"]] * 3 + [
        ["node02"]
    ]


@pytest.mark.slow
def test_a_limit_that_backfill_has_cut_down_does_not_carry_over(own_cluster):
    # The test plays backfill's part. The real one may cut the next job's limit down as well.
    lab, project = own_cluster("--nodes", "2", "--set", "SchedulerType=sched/builtin")
    project.app(PAUSES_ONCE)
    sweep = project.sweep("timeout_min=50", "+hydra.launcher.additional_parameters.time-min=10")
    project.await_reports(1)
    lab.run("scontrol", "update", f"JobId={project.status().job_id}", "TimeLimit=10")
    warn(lab, project)
    sweep.succeeds()
    assert lab.job(project.status().job_id, "TimeLimit") == "50:00"


def test_a_node_on_which_python_does_not_start_swallows_no_run(lab, cluster):
    cluster.app("return socket.gethostname()")
    script = f'#!/bin/sh\n[ "$(hostname)" != node01 ] && exec {sys.executable} "$@"\necho $SLURM_JOB_ID >>swallowed; exit 1'
    cluster.write("python.sh", script).chmod(0o755)
    keys = f"exclusive=true exclude=[node03,node04] python=./python.sh {NO_TORCH}"
    assert "on node01 could not start Python" in cluster.sweep(keys, "x=range(4)").succeeds()
    assert cluster.values() == ["node02"] * 4
    assert len(set((cluster.path / "swallowed").read_text().split())) == 1


def test_sruns_own_words_end_the_run_at_once(cluster):
    cluster.app("pass")
    assert "unrecognized option '--nope'" in cluster.sweep("srun_args=['--nope']").fails()
    assert endings(cluster) == ["crash"]


WRAPPERS = {
    # As Apptainer's does, the process in the middle has a command line of its own.
    "no exec": f'printf "%s\\0" "$@" >words\nxargs -0 -a words {sys.executable}\nexit $?',
    "clean environment": f'env -i TEST_PROJECT="$TEST_PROJECT" PYTHONPATH="$PYTHONPATH" PATH=/nonexistent {sys.executable} "$@"',
}


@pytest.mark.parametrize("way", [slow("no exec"), "clean environment", slow("through srun")])
def test_a_container_saves_at_the_warning_and_requeues(lab, cluster, way):
    cluster.app(PAUSES_ONCE)
    cluster.write("container", f"#!/bin/sh\n{WRAPPERS.get(way, 'echo export PATH=/nonexistent')}").chmod(
        0o755
    )
    key = "python=./container" if way in WRAPPERS else f"srun_args=['--task-prolog={cluster.path}/container']"
    sweep = cluster.sweep(key)
    cluster.await_reports(1)
    warn(lab, cluster)
    sweep.succeeds()
    assert (endings(cluster), cluster.values()) == (["timeout", "completed"], ["1"])
    assert cluster.status().attempts[0].saved_step > 0


@pytest.mark.slow
@pytest.mark.skipif(not CAN_LIMIT_MEMORY, reason="the lab needs cgroup v1 for memory limits")
def test_running_out_of_memory_is_named_and_blames_no_node(own_cluster):
    lab, project = own_cluster("--nodes", "2", "--memory")
    project.app("""
        import psutil
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 0:
            hoard = [bytearray(b"x") * 2**26 for _ in range(100)]
        if attempt < cfg.x:
            psutil.Process().parents()[1].kill()
            time.sleep(1000)
    """)
    project.sweep(f"mem=500M {NO_TORCH}", "x=0,2").succeeds()
    assert [len(project.status(index).attempts) for index in range(2)] == [2, 3]
    assert [lab.final_state(project.status(index).job_id) for index in range(2)] == ["COMPLETED"] * 2
    output = project.sweep("mem=110M", "hydra.sweep.dir=small").fails()
    assert "running out of memory. Raise hydra.launcher.mem_gb" in output
    assert {each.hosts[0] for each in project.status(sweep="small").attempts} == {"node01"}
