"""dist_search under dist_local."""

import json
import re

import pytest
from omegaconf import OmegaConf

from dist_runtime import load_checkpoint, load_results
from support import slow
from support.project import NO_TORCH


def search(project, keys, *overrides, launcher=NO_TORCH):
    given = [f"hydra.sweeper.{key}" for key in keys.split()]
    return project.sweep(launcher, "hydra/sweeper=dist_search", *given, *overrides)


# The better a trial is, the later it comes, but for the first. The others never end unless they are stopped.
RANKS_BADLY = """
    number = HydraConfig.get().job.num
    loss = [1, 2, float("nan"), 0][number]
    for step in {steps}:
        dist_runtime.log_metrics({{"loss": loss + 1 / (step + 1)}}, step)
        if loss <= 1 and step == 3:
            wait_for_file(f"sweep/.dist/rungs/0/{{number}}.json")
            break
        time.sleep(0.02)
    return "the end"
"""


@pytest.mark.parametrize("has_checkpointer", [False, slow(True)])
def test_bad_trials_are_stopped_early(project, has_checkpointer):
    steps = "dist_runtime.Checkpointer({}).steps(10**6)" if has_checkpointer else "range(10**6)"
    project.app(RANKS_BADLY.format(steps=steps))
    keys = "n_trials=4 n_jobs=1 metric=loss sampler=random early_stopping.min_steps=3"
    output = search(
        project, keys, "x=interval(0,1)", launcher="ranks_per_node=2" if has_checkpointer else NO_TORCH
    ).succeeds()
    runs, rows = project.runs(), load_results(project.path / "sweep")
    assert [(run["state"], run["stopped_early"], len(run["attempts"])) for run in runs] == [
        ("completed", stopped, 1) for stopped in (False, True, True, False)
    ]
    last = [row for row in load_results(project.path / "sweep", history=True) if row["index"] == 1][-1]
    assert runs[1]["result"] == runs[1]["metrics"]["loss"] == last["loss"]
    assert not has_checkpointer or load_checkpoint(rows[1]["checkpoint"], {}) == last["step"] + 1
    best = OmegaConf.load(project.path / "sweep/optimization_results.yaml")
    assert (best.best_value, best.best_params.x) == (0.25, rows[3]["x"])
    assert "Best: loss 0.25 in trial 3" in output
    assert "Best loss" in (project.path / project.cli("report").succeeds().strip()).read_text()


@pytest.mark.slow
def test_a_search_is_cancelled_resumed_and_extended_with_tpe(project):
    project.app(
        "report(x=cfg.x, number=HydraConfig.get().job.num); HydraConfig.get().job.num < 4 or wait_for_file('go'); return cfg.x"
    )
    space, sampler = "x=interval(0,1)", "hydra.sweeper.sampler={n_startup_trials:3}"
    left_in = "hydra.sweeper._target_=hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper"
    sweep = search(project, "n_trials=8", space, sampler, left_in)
    project.await_reports(6)
    status = json.loads(project.cli("status", "--json").succeeds())
    assert (status["search"]["n_trials"], status["search"]["best"]["index"] < 4) == (8, True)
    project.cli("cancel").succeeds()
    sweep.succeeds()
    assert project.states() == ["completed"] * 4 + ["cancelled"] * 4
    project.write("go", "")
    for change in ("x=2", "++x=2"):
        assert "--set cannot change x" in project.cli("resume", "0", "--set", change).fails()
    project.cli("resume").succeeds()
    extending = f"{NO_TORCH} extend=true"
    assert (
        "another space"
        in search(project, "n_trials=10", "x=interval(0,2)", sampler, launcher=extending).fails()
    )
    search(project, "n_trials=10", space, sampler, launcher=extending).succeeds()
    runs = project.runs()
    assert [(run["state"], run["warnings"]) for run in runs] == [("completed", [])] * 10
    assert {(row["number"], row["x"]) for row in project.reports()} == {
        (run["index"], run["result"]) for run in runs
    }


@pytest.mark.parametrize(
    ("app", "keys", "words", "started"),
    [
        ("raise KeyError('typo')", "", "since its first 4 trials failed: rank 0", 4),
        (
            "dist_runtime.log_metrics({'val_loss': 1})",
            "metric=val/loss",
            "not logged hydra.sweeper.metric=val/loss. It has logged val_loss",
            1,
        ),
        slow("return {'loss': 1}", "", "needs a number from each trial", 1),
    ],
    ids=["a bug", "no such metric", "no number"],
)
def test_a_search_that_cannot_work_stops_and_shows_why(project, app, keys, words, started):
    project.app(app)
    assert words in search(project, f"n_trials=9 n_jobs=1 sampler=random {keys}", "x=1,2").fails()
    assert project.states() == ["failed"] * started + ["cancelled"] * (9 - started)
    assert words in project.runs()[-1]["reason"]


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("hydra.launcher.ranks_per_node=${x}", "x changes hydra.launcher.ranks_per_node"),
        ("hydra.sweep.subdir=${x}", "x changes a trial's folder"),
        ("hydra/launcher=basic", "needs one of our launchers"),
    ],
)
def test_what_is_refused_before_anything_starts(project, override, words):
    project.app("pass")
    assert words in search(project, "sampler=grid", "x=1,2", override, launcher="").fails()
    assert not (project.path / "sweep/.dist").exists()


def test_another_sweeper_that_is_cut_short_is_not_shown_as_finished(project):
    project.app(
        "report(x=cfg.x); cfg.x == 1 and os.kill(int((HERE / 'pid').read_text()), signal.SIGKILL)",
        top="RANK < 0 and (HERE / 'pid').write_text(str(os.getpid()))",
    )
    project.sweep(NO_TORCH, "x=0,0", "hydra.sweeper.max_batch_size=1", "hydra.sweep.dir=whole").succeeds()
    project.sweep(NO_TORCH, "x=0,1,2", "hydra.sweeper.max_batch_size=1").fails()
    assert "cut short" not in project.cli("wait", "whole").succeeds()
    assert "cut short: its sweeper ended after 2 of its 3 runs" in project.cli("wait", "sweep").fails()
    assert "cut short" in project.cli("status", "sweep").succeeds()


@pytest.mark.slow
def test_failed_trials_that_resume_mends_are_still_stopped_early(project):
    project.app(
        """
        for step in range(10 if HydraConfig.get().job.num == 0 else 10**6):
            assert not cfg.broken
            dist_runtime.log_metrics({"loss": HydraConfig.get().job.num}, step)
            time.sleep(0.01)
        """
    )
    keys = "n_trials=3 n_jobs=1 metric=loss sampler=random early_stopping.min_steps=3"
    search(project, keys, "x=interval(0,1)", "+broken=true").fails()
    assert project.states() == ["failed"] * 3
    project.cli("resume", "--set", "broken=false").succeeds()
    assert [run["stopped_early"] for run in project.runs()] == [False, True, True]


def test_a_sweep_whose_last_batch_has_failed_is_not_cut_short(project):
    project.app("assert cfg.x == 0 or (HERE / 'mended').exists()")
    project.sweep(NO_TORCH, "x=0,1", "+y=1", "+name=run_${y}", "hydra.sweeper.max_batch_size=2").fails()
    project.write("mended", "")
    assert "cut short" not in project.cli("resume").succeeds()


@pytest.mark.slow
def test_a_search_and_its_extension_are_resumed_as_one_and_no_stale_best_is_left(project):
    project.app("assert not cfg.broken; return cfg.x")
    space = "x=interval(0,1)", "+broken=false"
    search(project, "n_trials=2 sampler=random", *space).succeeds()
    search(project, "n_trials=4 sampler=random", *space, launcher=f"{NO_TORCH} extend=true").succeeds()
    other_job = "+hydra.job.env_set.OMP_NUM_THREADS=2"
    search(
        project, "n_trials=5 sampler=random", *space, other_job, launcher=f"{NO_TORCH} extend=true"
    ).succeeds()
    assert (project.path / "sweep/optimization_results.yaml").exists()
    output = project.cli("resume", "0-4", "--set", "broken=true").fails()
    assert re.findall(r"Layout of (\d) run", output) == ["4", "1"]
    assert not (project.path / "sweep/optimization_results.yaml").exists()


@pytest.mark.slow
def test_a_search_that_finds_only_nan_is_no_success(project):
    project.app("return float('nan')")
    assert "no value but NaN" in search(project, "n_trials=2 sampler=random", "x=1,2").fails()
    assert "No trial is the best" in project.cli("wait").fails()
