"""Runs side by side under dist_local."""

import os
import signal

import psutil

from support import wait_for
from support.project import NO_TORCH

WAITS = """
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    print("this is", cfg.x)
    report(x=cfg.x, attempt=attempt, pid=os.getpid(), port=os.environ["MASTER_PORT"], cpus=sorted(os.sched_getaffinity(0)))
    wait_for_file(f"go-{cfg.x}")
    return cfg.x
"""


def test_a_free_slot_takes_the_next_run_and_trouble_in_one_leaves_the_other_alone(project):
    project.app(WAITS)
    sweep = project.sweep(f"runs_at_once=2 {NO_TORCH}", "x=range(4)")
    long, first = (project.await_reports(1, x=x)[0] for x in range(2))
    assert long["port"] != first["port"]
    assert len(os.sched_getaffinity(0)) < 2 or set(long["cpus"]).isdisjoint(first["cpus"])
    os.kill(first["pid"], signal.SIGKILL)
    fork_server = psutil.Process(project.await_reports(1, x=1, attempt=1)[0]["pid"]).parent()
    fork_server.kill()
    project.await_reports(1, x=1, attempt=2)
    project.cli("cancel", "1").succeeds()
    project.await_reports(1, x=2)
    assert project.states() == ["running", "cancelled", "running", "pending"]
    for x in (2, 3):
        project.write(f"go-{x}", "")
    wait_for(lambda: project.states()[2:] == ["completed"] * 2, "the short runs")
    project.write("go-0", "")
    output = sweep.fails()
    assert ("2 runs at once" in output, "this is" in output) == (True, False)
    assert [len(run["attempts"]) for run in project.runs()] == [1, 3, 1, 1]
    assert project.cli("logs", "2").succeeds().count("this is") == 1
    assert "Showing run 2, of 2" in project.cli("logs", "x=2,3").succeeds()
    project.write("go-1", "")
    project.cli("resume").succeeds()
    assert [run["result"] for run in project.runs()] == [0, 1, 2, 3]
    project.cli("report").succeeds()
    assert "Slots stood idle for" in (project.path / "sweep/report.html").read_text()
    project.assert_no_process_left()


def test_a_notice_and_ctrl_c_save_all_the_runs(project):
    project.app("""
        rt, state = dist_runtime.init(), {"steps": []}
        saver = dist_runtime.Checkpointer({"state": state})
        first = saver.restore()
        for step in saver.steps(10**6):
            if rt.attempt == 2:
                break
            if step == first:
                report(x=cfg.x, attempt=rt.attempt)
            state["steps"].append(step)
            time.sleep(0.01)
            saver.step()
        return state["steps"] == list(range(len(state["steps"]))) and len(state["steps"]) >= 2
    """)
    sweep = project.sweep("runs_at_once=3 ranks_per_node=2", "x=0,1")
    for attempt, number in enumerate([signal.SIGUSR2, signal.SIGINT]):
        project.await_reports(4, attempt=attempt)
        sweep.process.send_signal(number)
    assert "dist-sweep resume" in sweep.fails()
    project.cli("resume").succeeds()
    runs = project.runs()
    assert [[each["ended_by"] for each in run["attempts"]] for run in runs] == [
        ["timeout", "cancelled", "completed"]
    ] * 2
    assert [run["result"] for run in runs] == [True, True]
    project.assert_no_process_left()


def test_a_preload_that_fails_for_a_while_fails_only_the_runs_of_that_while(project):
    project.write("flaky/part.py", "is_whole = True")
    project.write(
        "flaky/__init__.py",
        """
        import os, flaky.part
        with open(os.environ["TEST_PROJECT"] + "/tries", "a") as tries:
            tries.write("x")
            assert tries.tell() > 3
        """,
    )
    project.app("return sys.modules['flaky'].part.is_whole")
    assert "cannot import flaky" in project.sweep("runs_at_once=2 preload=[flaky]", "x=range(6)").fails()
    assert [run["result"] for run in project.runs()] == [None, None, True, True, True, True]
