"""Restarts in place and hangs, under dist_local."""

import signal
import time
import uuid
from pathlib import Path

import pytest

from support import slow, wait_for
from support.interruptions import TRAINS, endings, fault_once, unbroken
from support.project import NO_TORCH

TWO = "ranks_per_node=2"
ATTEMPT = "ATTEMPT = int(os.environ.get('TORCHELASTIC_RESTART_COUNT', -1))"


@pytest.mark.parametrize(
    ("statement", "step", "attempts"),
    [("1 / 0", 1, 1), ("1 / 0", 6, 2), slow("ctypes.string_at(0)", 6, 2)],
    ids=["before the first step", "exception", "segfault"],
)
def test_a_deterministic_bug_is_retried_at_most_once(project, statement, step, attempts):
    project.app(TRAINS, top=f"import ctypes\ndef fault(rt, step):\n    if step == {step}: {statement}")
    output = project.sweep(TWO, "+every=2", "+workers=0").fails()
    assert endings(project) == ["crash"] * attempts
    assert ("twice in the same way" in output) == (attempts == 2)


@pytest.mark.parametrize(("keys", "expected"), [("", ["crash"]), ("max_restarts=1", ["crash", "completed"])])
def test_an_app_with_its_own_checkpoints_is_restarted_when_asked(project, keys, expected):
    project.app("assert ATTEMPT > 0", top=ATTEMPT)
    project.sweep(f"{keys} {NO_TORCH}").process.wait()
    assert endings(project) == expected


def test_nothing_of_an_earlier_attempt_is_left(project):
    project.app(
        top=f"{ATTEMPT}\nimport psutil, subprocess, multiprocessing.util",
        body="""
            if ATTEMPT == 0:
                deaf = "trap '' TERM; setsid sleep 1000 >/dev/null & echo $!"
                (HERE / "straggler").write_bytes(subprocess.check_output(deaf, shell=True))
                Path(multiprocessing.util.get_temp_dir(), "socket").touch()
                report(template=os.getppid())
                os.kill(os.getpid(), signal.SIGKILL)
            report(template=os.getppid())
            return [psutil.pid_exists(int((HERE / "straggler").read_text())), list(HERE.glob("tmp/*/socket"))]
        """,
    )
    (project.path / "tmp").mkdir()
    project.sweep(NO_TORCH, TMPDIR=str(project.path / "tmp")).succeeds()
    assert project.values() == [[False, []]]
    assert len({row["template"] for row in project.reports()}) == 1
    assert not list(project.path.glob("tmp/*"))


def test_a_notice_that_arrives_mid_restart_is_not_lost(project):
    project.app(
        TRAINS,
        top=fault_once("1 / 0", rank=0, step=3)
        + f"    {ATTEMPT}\n        if ATTEMPT == 1: report(held=True); wait_for_file('sent')",
    )
    sweep = project.sweep("", "+every=2")
    project.await_reports(1, held=True)
    sweep.process.send_signal(signal.SIGUSR2)
    wait_for(lambda: "to stop at a step boundary" in sweep.output, "the notice")
    project.write("sent", "")
    sweep.succeeds()
    assert endings(project) == ["crash", "timeout", "completed"]
    assert project.values() == [unbroken(1)]


@pytest.mark.slow
def test_a_rank_that_holds_the_gil_in_c_is_named(project):
    project.app(TRAINS, top=fault_once("ctypes.PyDLL(None).system(b'sleep 1000')", rank=1))
    output = project.sweep(f"{TWO} hang_timeout_s=5", "+every=4").succeeds()
    assert "is in load_batch, app.py:" in project.status().attempts[0].failure.what
    assert "rank 1 on" in output
    assert "1 rank waits in" in (project.path / "sweep/0/logs/stacks-0-1.log").read_text()
    assert project.values() == [unbroken(2)]


def test_a_collective_that_times_out_blames_the_rank_that_never_came(project):
    project.app(
        top=ATTEMPT,
        body="""
            import datetime, torch, torch.distributed as dist
            dist_runtime.init()
            dist.barrier()
            impatient = dist.new_group(timeout=datetime.timedelta(seconds=5))
            if (ATTEMPT, RANK) == (0, 2):
                time.sleep(1000)
            dist.all_reduce(torch.ones(1), group=impatient if ATTEMPT == 0 else None)
            return os.environ["TORCH_FR_DUMP_TEMP_FILE"]
        """,
    )
    project.sweep("ranks_per_node=3").succeeds()
    failure = project.status().attempts[0].failure
    assert (endings(project), failure.rank) == (["hang", "completed"], 2)
    assert "in all_reduce" in failure.what
    assert project.values() == [str(project.path / "sweep/0/logs/nccl-1-rank")]


def test_by_default_a_long_silence_is_reported_and_nothing_is_killed(project):
    project.write(
        "site/sitecustomize.py", "import dist_runtime.node.leader.watchdog as dog; dog.LEAST_WARNING_S = 1"
    )
    project.app(TRAINS, top=fault_once("wait_for_file('go')", rank=1, step=2))
    sweep = project.sweep(TWO, "+workers=0", PYTHONPATH=f"{project.path}/site:{project.env['PYTHONPATH']}")
    wait_for(lambda: "is in wait_until, app.py" in sweep.output, "the warning")
    project.write("go", "")
    assert "No step for" in sweep.succeeds()
    assert endings(project) == ["completed"]
    assert any(
        "in load_batch" in path.read_text() for path in project.path.glob("sweep/0/logs/stacks-0-*.log")
    )


@pytest.mark.slow
def test_a_slow_save_is_no_hang(project):
    project.app("""
        class Slow:
            state_dict = lambda self: time.sleep(self.seconds)
            load_state_dict, seconds = print, 0

        checkpoints = dist_runtime.Checkpointer({"slow": Slow()}, every_steps=1)
        Slow.seconds = 7
        checkpoints.step()
        from dist_runtime.rank.checkpoint import saving
        write = saving.write_share
        saving.write_share = lambda *arguments: time.sleep(7) or write(*arguments)
        Slow.seconds = 0
        checkpoints.step()
    """)
    project.sweep("hang_timeout_s=4").succeeds()
    assert (project.path / "sweep/0/checkpoints/step-000000002").exists()
    assert endings(project) == ["completed"]


def test_preload_imports_once_and_leaves_out_what_a_fork_would_break(project):
    project.write("heavy.py", "import os; PID = os.getpid()")
    project.write("ranked.py", "import os; RANK = os.environ.get('LOCAL_RANK', '0')")
    project.write("eager.py", "import os, torch; PID = os.getpid(); torch.cuda.is_initialized = lambda: True")
    project.app(
        "import heavy, ranked, eager; report(seen=[heavy.PID == os.getppid(), ranked.RANK, eager.PID == os.getpid()])"
    )
    output = project.sweep(f"{TWO} preload=[ranked,heavy,eager]").succeeds()
    assert [row["seen"] for row in project.reports()] == [[True, "0", True], [True, "1", True]]
    assert "Not preloading ranked: importing it reads LOCAL_RANK" in output
    assert "Not preloading eager: importing it starts CUDA" in output


@pytest.mark.parametrize(
    ("seeding", "draw"),
    [
        ("random.seed(1)", "random.random()"),
        slow("numpy.random.seed(1)", "numpy.random.random()"),
        slow("torch.manual_seed(1)", "torch.rand(1).item()"),
    ],
)
def test_a_module_that_sets_a_seed_is_not_preloaded(project, seeding, draw):
    project.write(
        "draws.py", "import os, random, numpy; PID = os.getpid(); random.random(); numpy.random.rand()"
    )
    project.write("seeds.py", f"import random, numpy, torch; {seeding}")
    project.app(
        f"import draws, seeds, random, numpy, torch; report(drawn={draw}, is_own=draws.PID == os.getpid())"
    )
    assert (
        "Not preloading seeds: importing it seeds" in project.sweep(f"{TWO} preload=[draws,seeds]").succeeds()
    )
    first, second = project.reports()
    assert (first["drawn"], first["is_own"]) == (second["drawn"], False)


def test_a_preload_that_does_not_import_fails_at_once(project):
    project.app("pass")
    assert "take it out of hydra.launcher.preload" in project.sweep("preload=[no_such_module]").fails()
    assert endings(project) == ["crash"]


def test_the_record_holds_none_of_the_environment(project):
    project.app("raise ValueError", config="hydra: {job: {env_set: {TOKEN: '${oc.env:API_KEY}'}}}")
    secret = uuid.uuid4().hex
    project.sweep(NO_TORCH, API_KEY=secret).fails()
    files = [path for path in project.path.glob("sweep/.dist/**/*") if path.is_file()]
    assert files
    assert not any(secret.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("leaver", "body", "words"),
    [
        (0, "if RANK == 1:\n    dist_runtime.init()", "the start of the process group"),
        slow(
            1,
            "checkpoints = dist_runtime.Checkpointer({})\nif RANK == 0:\n    checkpoints.save()",
            "a save or restore",
        ),
    ],
    ids=["init", "a save"],
)
def test_a_wait_of_our_own_for_a_rank_that_has_returned_ends_the_run(project, leaver, body, words):
    project.app(body)
    assert (
        f"had already returned, and left rank {1 - leaver} waiting in {words}" in project.sweep(TWO).fails()
    )
    assert [attempt.failure.rank for attempt in project.status().attempts] == [leaver]


@pytest.fixture
def freezer():
    """A control group whose processes, once frozen, do not die of SIGKILL until they are thawed."""
    group = Path("/sys/fs/cgroup/freezer", f"dist-test-{uuid.uuid4().hex}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs root and the cgroup v1 freezer")
    yield group
    (group / "freezer.state").write_text("THAWED")
    wait_for(lambda: not (group / "tasks").read_text(), "the group to empty")
    group.rmdir()


@pytest.mark.slow
def test_a_killed_rank_that_is_slow_to_go_is_waited_for(project, freezer):
    project.app(
        top=ATTEMPT,
        body="""
            if ATTEMPT == 0:
                report(pid=os.getpid())
                wait_for_file("frozen" if RANK == 0 else "never")
                os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    sweep = project.sweep(f"{TWO} {NO_TORCH}")
    (freezer / "cgroup.procs").write_text(str(project.await_reports(2)[1]["pid"]))
    (freezer / "freezer.state").write_text("FROZEN")
    wait_for(lambda: (freezer / "freezer.state").read_text() == "FROZEN\n", "the freeze")
    project.write("frozen", "")
    time.sleep(65)  # the slow death itself
    (freezer / "freezer.state").write_text("THAWED")
    sweep.succeeds()
    assert endings(project) == ["crash", "completed"]
