"""Adding points to a sweep, and taking a run further."""

import shutil

import pytest

from support.project import NO_TORCH

EXTEND = f"{NO_TORCH} extend=true"


def test_two_at_once_run_each_new_point_once_with_todays_code(project):
    project.app("report(x=cfg.x); return cfg.x")
    assert "there is no sweep in" in project.sweep(EXTEND, "x=1").fails()
    project.sweep(NO_TORCH, "x=1e-3,2").succeeds()
    assert "set hydra.launcher.extend=true" in project.sweep(NO_TORCH, "x=1").fails()
    assert "made with the launcher dist_local" in project.sweep(EXTEND, "hydra/launcher=dist_slurm").fails()
    project.app("report(x=cfg.x); return [cfg.x, os.environ['GIVEN']]")
    both = [project.sweep(EXTEND, "x=3,0.001,4", "+hydra.job.env_set.GIVEN=now") for _ in range(2)]
    assert "The code has changed since the sweep's last runs (app.py" in "".join(
        each.succeeds() for each in both
    )
    assert project.values()[2:] == [[3, "now"], 0.001, [4, "now"]] * 2
    assert sorted(row["x"] for row in project.reports()) == [0.001, 2, 3, 4]
    runs = project.runs()
    assert [run["overrides"] for run in runs] == [["x=0.001"], ["x=2"], ["x=3"], ["x=4"]]
    assert runs[0]["code"] == runs[1]["code"] != runs[2]["code"]


@pytest.mark.slow
def test_a_sweeper_that_is_still_at_work_numbers_its_runs_after_the_added_ones(project):
    project.app("report(x=cfg.x)\nif cfg.x == 0: wait_for_file('go')\nreturn cfg.x")
    first = project.sweep(NO_TORCH, "x=0,1", "hydra.sweeper.max_batch_size=1")
    project.await_reports(1)
    project.sweep(EXTEND, "x=5").succeeds()
    project.write("go", "")
    first.succeeds()
    assert [(run["overrides"], run["result"]) for run in project.runs()] == [
        ([f"x={x}"], x) for x in (0, 5, 1)
    ]
    project.cli("resume", "sweep", "0", "--set", "x=9", "--wait").succeeds()
    assert "has 2 of these points, and lacks 0" in project.sweep(EXTEND, "x=0,1").succeeds()


def test_cancel_on_a_copy_leaves_the_original_alone(project):
    project.app("report(); wait_for_file('go')")
    sweep = project.sweep(NO_TORCH)
    project.await_reports(1)
    shutil.copytree(project.path / "sweep", project.path / "copy", symlinks=True)
    assert "This is a copy of the sweep in" in project.cli("cancel", "copy").fails()
    project.write("go", "")
    sweep.succeeds()


def test_a_run_that_is_taken_further_and_killed_keeps_its_earlier_result_and_its_last_metric(project):
    project.app(
        """
        from dist_runtime.rank import metric_log
        for loss in (1, 0.5):
            dist_runtime.log_metrics({"loss": loss + cfg.x})
            metric_log.flush(in_full=loss == 1)
        if cfg.x:
            os.kill(os.getpid(), signal.SIGKILL)
        return 7
        """
    )
    project.sweep(f"{NO_TORCH} max_restarts=0").succeeds()
    assert "it begins again" in project.cli("resume", "sweep", "0", "--set", "x=1", "--wait").fails()
    (run,) = project.runs()
    assert ([each["result"] for each in run["attempts"]], run["metrics"]) == ([7, None], {"loss": 1.5})
