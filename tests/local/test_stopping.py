"""Notices at a desk: under dist_local, torchrun and plain python."""

import signal

import psutil
import pytest

from support import slow
from support.interruptions import TRAINS, assert_each_step_once, unbroken
from support.project import NO_TORCH, TORCHRUN

OWN_CHECKPOINTS = """
    import torch
    rt = dist_runtime.init()
    saved = rt.output_dir / f"step{RANK}"
    step = int(saved.read_text()) if saved.exists() else 0
    report(began=step, attempt=rt.attempt)
    while rt.attempt == 0:
        torch.distributed.all_reduce(torch.ones(1))
        step += 1
        if dist_runtime.should_stop(step):
            saved.write_text(str(step))
            return "stopped"
    return "finished"
"""


def test_sigusr2_rehearses_a_time_limit(project):
    project.app(TRAINS)
    sweep = project.sweep("ranks_per_node=2", "+pauses=[3,6]")
    for step in (3, 6):
        project.await_reports(2, step=step)
        sweep.process.send_signal(signal.SIGUSR2)
    sweep.succeeds()
    assert project.values() == [unbroken(2)]
    assert [attempt.ended_by for attempt in project.status().attempts] == ["timeout", "timeout", "completed"]
    assert_each_step_once(project, ranks=2, attempts=3)


def test_ctrl_c_saves(project):
    project.app(TRAINS)
    sweep = project.sweep("ranks_per_node=2", "+pauses=[3]")
    project.await_reports(2, step=3)
    sweep.process.send_signal(signal.SIGINT)
    sweep.fails()
    assert (project.status().state, project.status().attempts[0].saved_step) == ("cancelled", 3)
    assert [path.name for path in project.path.glob("sweep/0/checkpoints/*")] == ["step-000000003"]


def test_an_app_that_returns_after_should_stop_is_not_finished(project):
    project.app(
        OWN_CHECKPOINTS,
        top="""
            from hydra.experimental.callback import Callback

            class Spy(Callback):
                def on_job_end(self, job_return, **_): report(ended=job_return.status.name)
        """,
        config="hydra: {callbacks: {spy: {_target_: __main__.Spy}}}",
    )
    sweep = project.sweep("ranks_per_node=2")
    project.await_reports(2)
    sweep.process.send_signal(signal.SIGUSR2)
    sweep.succeeds()
    assert project.values() == ["finished"]
    saved = project.status().attempts[0].saved_step
    assert [row["began"] for row in project.reports(attempt=1)] == [saved, saved]
    assert len(project.reports(ended="COMPLETED")) == 1


def test_a_warning_when_a_save_takes_longer_than_the_notice(project):
    project.app("dist_runtime.Checkpointer({}).save()")
    assert "Raise hydra.launcher.signal_delay_s" in project.sweep("signal_delay_s=0").succeeds()


@pytest.mark.parametrize("starter", [[], slow(TORCHRUN)], ids=["python", "torchrun"])
def test_sigterm_with_no_supervisor(project, starter):
    ranks = 2 if starter else 1
    project.app(TRAINS)
    command = project.python(*starter, "app.py", "hydra.run.dir=run", "+pauses=[3]")
    last = project.await_reports(ranks, step=3)[-1]
    psutil.Process(last["pid"]).terminate()
    output = command.fails()
    assert "exitcode  : 75" in output if starter else command.process.returncode == 75
    project.python(*starter, "app.py", "hydra.run.dir=run").succeeds()
    assert project.reports(done=True)[0]["weights"] == unbroken(ranks)
    assert [row["step"] for row in project.reports(done=False, rank=last["rank"])] == list(range(1, 13))


@pytest.mark.parametrize("method", ["fork", slow("spawn")])
def test_a_rank_can_still_terminate_its_children(project, method):
    project.app(f"""
        import multiprocessing, subprocess
        context = multiprocessing.get_context({method!r})
        child, program = context.Process(target=time.sleep, args=[1000]), subprocess.Popen(["sleep", "1000"])
        child.start(), child.terminate(), child.join(), program.terminate()
        with context.Pool(1) as pool:
            pool.apply_async(time.sleep, [1000])
        context.Process(target=time.sleep, args=[1000], daemon=True).start()
        return [child.exitcode, program.wait()]
    """)
    project.sweep(NO_TORCH).succeeds()
    assert project.values() == [[-signal.SIGTERM] * 2]


@pytest.mark.slow
def test_spawned_loader_workers_outlive_a_warning_to_every_process(project):
    project.app(TRAINS)
    sweep = project.sweep("", "+pauses=[1]", "+context=spawn", "+epochs=1", "+workers=1")
    rank = psutil.Process(project.await_reports(1, step=1)[0]["pid"])
    workers = [child for child in rank.children() if "spawn_main" in " ".join(child.cmdline())]
    assert len(workers) == 1
    for number in (signal.SIGUSR2, signal.SIGTERM):
        workers[0].send_signal(number)
    project.write("go-1", "")
    sweep.succeeds()
    assert len(project.status().attempts) == 1


@pytest.mark.parametrize(
    "leaving",
    [
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); os.kill(os.getpid(), signal.SIGTERM); time.sleep(1000)",
        "os.kill(os.getpid(), signal.SIGTERM); sys.exit()",
    ],
    ids=["in its own handler", "after ours"],
)
def test_an_app_that_exits_with_0_on_sigterm_has_not_completed(project, leaving):
    project.app(f"if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    {leaving}\nreturn 'done'")
    project.sweep(NO_TORCH).succeeds()
    assert project.values() == ["done"]


def test_an_app_that_swallows_interrupted_has_not_completed(project):
    project.app("""
        checkpoints = dist_runtime.Checkpointer({})
        first = checkpoints.restore()
        if first == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        try:
            while first == 0:
                checkpoints.step()
        except BaseException:
            return "half"
        return "whole"
    """)
    project.sweep().succeeds()
    assert project.values() == ["whole"]


def test_an_app_that_returns_for_its_own_sigterm_handler_is_not_finished(project):
    project.app("""
        checkpoints, flags = dist_runtime.Checkpointer({"stats": {}}), []
        signal.signal(signal.SIGTERM, lambda *_: flags.append(True))
        for step in range(checkpoints.restore(), 20):
            if (step, dist_runtime.init().attempt) == (5, 0):
                signal.raise_signal(signal.SIGTERM)
            if flags:
                break
            checkpoints.step()
        checkpoints.save()
        return step + 1
    """)
    project.sweep("ranks_per_node=2").succeeds()
    assert project.values() == [20]
    assert project.status().attempts[0].saved_step == 5


@pytest.mark.slow
def test_a_later_phase_with_fewer_steps_is_progress(project):
    project.app("""
        rt = dist_runtime.init()
        for attempt, (phase, steps, pause) in enumerate([("pretrain", 100, 80), ("finetune", 50, 30)]):
            for step in dist_runtime.Checkpointer({"stats": {}}, directory=rt.output_dir / phase).steps(steps):
                if (rt.attempt, step) == (attempt, pause):
                    report(phase=phase)
                    wait_until(is_asked_to_stop)
    """)
    sweep = project.sweep()
    for phase in ("pretrain", "finetune"):
        project.await_reports(1, phase=phase)
        sweep.process.send_signal(signal.SIGUSR2)
    sweep.succeeds()
    assert [attempt.saved_step for attempt in project.status().attempts] == [81, 131, 150]
