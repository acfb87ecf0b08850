"""What released versions wrote must go on opening."""

import shutil
import sys

import hydra
import pytest

from dist_runtime import load_checkpoint, load_results
from support import ROOT

STORED = sorted((ROOT / "tests/stored").glob("format-*"))


def as_if_made_here(project):
    for copy in project.path.glob("*/.dist/code/*"):
        (frozen_copy := copy / project.path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        (copy / "tmp/project").rename(frozen_copy)
    for path in (*project.path.glob("*/.dist/**/*.json"), *project.path.glob("*/.dist/batches/*.sh")):
        text = path.read_text().replace("/tmp/project", str(project.path))
        path.write_text(text.replace("/opt/env/bin/python", sys.executable))


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_sweep_opens_and_resumes_from_its_checkpoint(own_cluster, stored):
    _, project = own_cluster("--nodes", "1", "--set", "FirstJobId=100")
    shutil.copytree(stored, project.path, symlinks=True, dirs_exist_ok=True)
    done, failed = project.runs()
    assert (done["state"], done["step"], done["output_dir"]) == ("completed", 8, f"{project.path}/sweep/0")
    assert [attempt["cause"]["message"] for attempt in failed["attempts"]] == [
        "rank 1 on node01 raised ValueError: bad batch"
    ] * 2
    assert "from step 5" in project.cli("logs").succeeds()
    project.cli("report").succeeds()
    assert [row["state"] for row in load_results(project.path / "sweep")] == ["completed", "failed"]
    assert "1 completed, 1 failed" in project.cli("list").succeeds()
    assert load_checkpoint(load_results(project.path / "sweep")[1]["checkpoint"], {}) == 5
    assert "Move it back" in project.cli("resume").fails()

    as_if_made_here(project)
    project.cli("resume", "--failed", "--wait", MENDED="1").succeeds()
    resumed = project.runs()[1]
    assert resumed["attempts"][-1]["first_step"] == 6
    assert resumed["result"] == pytest.approx(done["result"])


def test_stored_queues_metrics_and_a_search_open_and_go_on(own_cluster):
    _, project = own_cluster("--nodes", "1", "--set", "FirstJobId=100")
    shutil.copytree(ROOT / "tests/stored/queues-and-metrics", project.path, symlinks=True, dirs_exist_ok=True)
    rows = load_results(project.path / "grid")
    assert [(row["lr"], row["steps"], f"{row['loss']:.3}") for row in rows] == [
        (0.1, 4, "0.0046"),
        (1e30, 4, "nan"),
        (0.01, 6, "0.0146"),
    ]
    assert load_checkpoint(project.path / "grid/0/checkpoints/best", {}) == 2
    assert "Best: loss 0.000338523 in trial 2" in project.cli("status", "search").succeeds()

    as_if_made_here(project)
    project.cli("resume", "search", "1", "--set", "steps=5", "--wait").succeeds()
    history = load_results(project.path / "search", history=True)
    assert [row["step"] for row in history if row["index"] == 1] == [1, 2, 3, 4, 5]
    assert project.runs("search")[1]["attempts"][-1]["first_step"] == 5


@pytest.mark.parametrize(("sweep", "job_id"), [("script", 1), ("function", 2)])
def test_a_job_that_was_queued_before_an_upgrade_runs(own_cluster, sweep, job_id):
    """The second has its `@distributed` function in a pickle, which names modules of ours."""
    if sweep == "function" and (sys.version_info[:2], hydra.__version__[:3]) != ((3, 11), "1.3"):
        pytest.skip("a pickled function needs the Python and the Hydra that made it")
    lab, project = own_cluster("--nodes", "1", "--set", f"FirstJobId={job_id}")
    shutil.copytree(ROOT / "tests/stored/queued-c74a867", project.path, dirs_exist_ok=True)
    (project.path / sweep / ".submitit").mkdir()  # empty until the job starts, so git does not keep it
    as_if_made_here(project)
    project.start("sbatch", f"{sweep}/.dist/batches/0.sh").succeeds()
    lab.run("scontrol", "release", str(job_id))
    project.cli("wait", sweep).succeeds()
    assert [run["result"] for run in project.runs(sweep)] == [[42, False]]
