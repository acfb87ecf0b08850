"""What released versions wrote must go on opening."""

import shutil
import sys

import pytest

from support import ROOT

STORED = sorted((ROOT / "tests/stored").glob("format-*"))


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
    assert "Move it back" in project.cli("resume").fails()

    # As if it had been made here.
    (copy,) = project.path.glob("sweep/.dist/code/*")
    (twin := copy / project.path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
    (copy / "tmp/project").rename(twin)
    for path in project.path.glob("sweep/.dist/**/*.json"):
        path.write_text(
            path.read_text()
            .replace("/tmp/project", str(project.path))
            .replace("/opt/env/bin/python", sys.executable)
        )
    project.cli("resume", "--wait", MENDED="1").succeeds()
    resumed = project.runs()[1]
    assert resumed["attempts"][-1]["first_step"] == 6
    assert resumed["result"] == pytest.approx(done["result"])
