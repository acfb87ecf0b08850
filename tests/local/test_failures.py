import contextlib
import signal

import psutil
import pytest

from support import slow, wait_for
from support.project import NO_TORCH

TWO = f"ranks_per_node=2 max_restarts=0 {NO_TORCH}"

# Rank 1 ends as the test says, once rank 0 has started a daemon and gone to sleep.
ONE_RANK_FAILS = """
    import ctypes, subprocess
    if RANK == 0:
        subprocess.run("setsid sleep 1000 &", shell=True)
        (HERE / "ready").touch()
        time.sleep(1000)
    wait_for_file("ready")
    {}
"""


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("raise ValueError('bad batch')", ["raised ValueError: bad batch", "in main"]),
        slow("sys.exit(3)", ["called sys.exit(3)"]),
        slow("os._exit(0)", ["exited with status 0 before its task had finished"]),
        ("os.kill(os.getpid(), signal.SIGKILL)", ["was killed by SIGKILL"]),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(1000)", ["was sent SIGTERM"]),
        ("ctypes.string_at(0)", ["was killed by SIGSEGV", "in main"]),
    ],
    ids=["exception", "exit", "_exit", "kill", "term", "segfault"],
)
def test_one_ranks_end_is_the_runs_end(project, statement, words):
    project.app(ONE_RANK_FAILS.format(statement))
    output = project.sweep(TWO).fails()
    on_disk = (project.path / "sweep/0/logs/failure.log").read_text()
    for text in ("rank 1 on", *words):
        assert text in output
        assert text in on_disk
    assert [row["status"] for row in project.returns()] == ["FAILED"]
    project.assert_no_process_left()


@pytest.mark.parametrize("sweeper", ["basic", slow("optuna hydra.sweeper.n_trials=2")])
def test_a_traceback_is_printed_once_and_with_no_terminal_escapes(project, sweeper):
    project.app("def load_batch(): raise ValueError('\\x1b[2Jbad batch')\nload_batch()")
    output = project.sweep(
        f"ranks_per_node=2 {NO_TORCH}", "x=1,2", *f"hydra/sweeper={sweeper}".split()
    ).fails()
    assert (output.count("in load_batch"), "\x1b[2J" in output) == (1, False)


def test_the_other_runs_go_on_and_the_sweeper_gets_the_exception(project):
    project.app(
        top="""
            class Diverged(ArithmeticError):
                def __init__(self, step, loss):
                    super().__init__(f"loss {loss} at step {step}")
        """,
        body="""
            if cfg.x == 2:
                raise Diverged(5, "nan")
            return cfg.x
        """,
    )
    project.sweep(NO_TORCH, "x=1,2,3").fails()
    assert project.values() == [1, "loss nan at step 5", 3]
    assert project.returns()[1]["types"][:2] == ["Diverged", "ArithmeticError"]


def test_a_failure_in_top_level_code(project):
    project.app("pass", top="assert RANK != 1, 'no data on this node'")
    assert "raised AssertionError: no data on this node" in project.sweep(TWO).fails()


def test_exit_0_is_a_success(project):
    project.app("sys.exit(0)")
    project.sweep(TWO).succeeds()
    assert project.values() == [None]


def test_a_child_that_the_app_forks_does_not_speak_for_the_rank(project):
    project.app("""
        for code in (0, 3):
            if (pid := os.fork()) == 0:
                sys.exit(code)
            os.waitpid(pid, 0)
        return "parent"
    """)
    project.sweep(NO_TORCH).succeeds()
    assert project.values() == ["parent"]


def test_a_result_that_cannot_be_pickled(project):
    project.app("import threading; return threading.Lock()")
    assert "its return value cannot be pickled" in project.sweep(NO_TORCH).fails()


@pytest.mark.parametrize(
    ("generations_up", "message"),
    [(1, "lost the process that starts its ranks"), (2, "was killed by SIGKILL and left no result"), (3, "")],
    ids=["template", "supervisor", "launcher"],
)
def test_no_process_outlives_a_killed_one_of_ours(project, generations_up, message):
    project.app("""
        os.system("setsid sleep 1000 &")
        report(pid=os.getpid())
        time.sleep(1000)
    """)
    sweep = project.sweep(TWO)
    psutil.Process(project.await_reports(2)[0]["pid"]).parents()[generations_up - 1].kill()
    assert message in sweep.fails()
    project.assert_no_process_left()


def test_ctrl_c_ends_the_run_and_the_sweep(project):
    project.app("report(); time.sleep(1000)")
    sweep = project.sweep(TWO, "x=1,2")
    project.await_reports(2)
    sweep.process.send_signal(signal.SIGINT)
    sweep.fails()
    assert (project.status(0).state, project.status(1)) == ("cancelled", None)
    assert project.states() == ["cancelled", "cancelled"]
    project.assert_no_process_left()


def test_a_slow_finally_does_not_hide_the_real_traceback(project):
    project.app("""
        import torch.distributed as dist
        dist_runtime.init()
        try:
            assert RANK != 1, "bad batch"
            dist.barrier()
        finally:
            dist.destroy_process_group()
            time.sleep(7 * RANK)  # being slow is the case under test
    """)
    assert "raised AssertionError: bad batch" in project.sweep("ranks_per_node=2").fails()


def test_a_thread_that_never_ends_does_not_hold_a_finished_run(project):
    project.app("import threading; threading.Thread(target=time.sleep, args=[1000]).start(); return 5")
    assert "we ended rank 0, which did not exit" in project.sweep(f"hang_timeout_s=1 {NO_TORCH}").succeeds()
    assert project.values() == [5]


def test_a_supervisor_killed_as_it_starts_leaves_no_temporary_folder(project):
    project.write(
        "slow.py", "import os, time; open(f'fork-server-{os.getpid()}', 'w').close(); time.sleep(1000)"
    )
    project.app("pass")
    (project.path / "tmp").mkdir()
    sweep = project.sweep("preload=[slow]", TMPDIR=str(project.path / "tmp"))
    (mark,) = wait_for(lambda: list(project.path.glob("fork-server-*")), "the fork server")
    fork_server = psutil.Process(int(mark.name.rpartition("-")[2]))
    for process in (fork_server.parent(), fork_server):
        process.kill()
    sweep.fails()
    assert not list(project.path.glob("tmp/dist-*"))


def test_an_exception_in_the_first_supervisor_is_shown_and_ends_the_run(project):
    project.app("wait_for_file('never')")
    project.prefix = ["sh", "-c", 'ulimit -n 28 && exec "$@"', "-"]
    output = project.sweep(f"ranks_per_node=6 {NO_TORCH}").fails()
    assert "Too many open files" in output
    assert "worker_group.py" in output
    project.assert_no_process_left()


def test_the_next_run_removes_the_temporary_folder_of_one_whose_processes_were_all_killed(project):
    project.app("report(); cfg.x or time.sleep(1000)")
    (temporary := project.path / "tmp").mkdir()
    project.sweep(NO_TORCH, TMPDIR=str(temporary))
    project.await_reports(1)
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in project.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)
    project.assert_no_process_left()
    assert list(temporary.glob("dist-*"))
    project.sweep(NO_TORCH, "x=1", "hydra.sweep.dir=next", TMPDIR=str(temporary)).succeeds()
    assert not list(temporary.glob("dist-*"))
