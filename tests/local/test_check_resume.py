"""`hydra.launcher.check_resume` on real apps. tests/unit/test_resume_verdict.py has its reasoning."""

import signal

import pytest

from support import EXAMPLE, slow

TOP = """
    import random
    import torch
    from torch.utils.data import DataLoader
    from dist_runtime import Checkpointer
    from support.training import counter
    from support.loops import prefetched
"""
LOOP = """
    dist_runtime.init()
    torch.manual_seed(0)
    model, own, stats = counter(), random.Random(0), dict(total=0)
    checkpoints = Checkpointer(dict(model=model, stats=stats), directory=cfg.get("directory"))
    total = 0
    for epoch, batches in checkpoints.epochs(DataLoader(range(6)), 3):
        total = 0
        for number, batch in {batches}:
            total += batch.item()
            {step}
            checkpoints.step()
    return total
"""


def app(
    project, step="model.bias.data += batch * torch.rand(1)", batches="enumerate(batches, batches.start)"
):
    project.app(LOOP.format(step=step, batches=batches), top=TOP)


def test_an_exact_app_passes_and_nothing_is_left_or_touched(project):
    app(
        project,
        "model.bias.data += number * torch.rand(1); report(attempt=dist_runtime.init().attempt, x=cfg.x)",
    )
    output = project.sweep("ranks_per_node=2 check_resume=10", "x=4,5", "+directory=kept").succeeds()
    assert "The app resumes exactly: with restarts after steps 1, 3, 6, 7, 8, " in output
    assert {(row["x"], row["attempt"]) for row in project.reports()} == {(4, attempt) for attempt in range(6)}
    assert not [name for name in ("sweep", "kept") if (project.path / name).exists()]
    project.assert_no_process_left()


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        slow({"step": "model.bias.data += own.random()"}, "part at step 2, on rank 0: model.bias differs"),
        slow({"step": "model.bias.data += number", "batches": "enumerate(batches)"}, "part at step 2"),
        slow({"batches": "enumerate(prefetched(batches))"}, "Put the prefetching around"),
        slow({"step": "stats['total'] = total"}, "stats.total differs"),
        slow({"step": "model.bias.data += 1"}, "after restarts, and 15 without"),
        slow({"step": "model.bias.data += time.time() % 1"}, "The app is not deterministic"),
    ],
    ids=["own generator", "enumerate", "look-ahead", "running sum", "return value", "not deterministic"],
)
def test_an_inexact_app_fails(project, loop, words):
    app(project, **loop)
    command = project.sweep("check_resume=100")
    assert words in command.fails()
    assert command.process.returncode == 1
    assert not (project.path / "sweep").exists()


@pytest.mark.slow
def test_ctrl_c_leaves_nothing(project):
    app(project, "report(); time.sleep(0.1)")
    command = project.sweep("check_resume=10")
    project.await_reports(1)
    command.process.send_signal(signal.SIGINT)
    assert "resumes exactly" not in command.fails()
    assert not (project.path / "sweep").exists()
    project.assert_no_process_left()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["train.py", "train_fsdp.py", "train_lightning.py"])
def test_the_examples_pass(project, name):
    output = project.sweep("ranks_per_node=3 check_resume=25", app=EXAMPLE.with_name(name)).succeeds()
    assert "The app resumes exactly" in output
    assert "No epoch ends" not in output
    assert "warning" not in output.lower()


@pytest.mark.slow
def test_transformers_callback_passes(project):
    project.app("from support import transformers_training; return transformers_training.train()")
    assert "that of an unbroken run at each of its 12 steps" in project.sweep("check_resume=20").succeeds()


@pytest.mark.slow
def test_on_slurm(lab, cluster):
    app(cluster)
    assert "The app resumes exactly" in cluster.sweep("nodes=2 check_resume=4 wait=false").succeeds()
    assert not (cluster.path / "sweep").exists()
