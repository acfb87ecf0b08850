"""The commands, on sweeps of dist_local."""

import os
from html.parser import HTMLParser

import pytest

from support import wait_for
from support.interruptions import TRAINS, endings, fault_once, unbroken
from support.project import NO_TORCH

NASTY = "<script>alert(1)</script>[bold]"


def test_status_logs_and_wait(project):
    project.app(
        """
        print("said by", RANK)
        assert cfg.x != 2, "no good"
        return {"loss": [cfg.x, float("nan")], "text": cfg.text}
    """,
        config="{x: 0, text: ''}",
    )
    project.sweep(
        f"ranks_per_node=2 {NO_TORCH}", "x=1,2", f"text='{NASTY}'", "hydra.sweep.dir=out/a/b"
    ).fails()
    done, failed = project.runs()
    assert (done["index"], done["state"], done["overrides"][0]) == (0, "completed", "x=1")
    assert done["result"] == {"loss": [1, "NaN"], "text": NASTY}
    assert [(each["ended_by"], each["cause"]["message"][-7:]) for each in failed["attempts"]] == [
        ("crash", "no good")
    ]
    table = project.cli("status", "out").succeeds()
    assert NASTY in table
    assert "2 runs: 1 completed, 1 failed" in table
    assert 'assert cfg.x != 2, "no good"' in project.cli("logs").succeeds()
    assert "said by 1" in project.cli("logs", "out/a/b", "0", "--rank", "1").succeeds()
    assert project.cli("wait").process.wait() == 1
    for words, message in [
        (["logs", "7"], "no run 7. Its runs are 0 to 1"),
        (["logs", "--rank", "2"], "Its ranks are 0 to 1"),
        (["status", "nowhere"], "There is no folder"),
        (["status", "reports"], "No sweep"),
        (["cancel", "out/a/b/1"], "lies inside a sweep"),
        (["report", "-o", "app.py/x.html"], "app.py"),
        (["resume", "additional_parameters=3"], "additional_parameters.NAME=VALUE"),
        (["resume", "nodes=0"], "nodes=0 is too small"),
        (["resume", "node=2"], "Did you mean nodes?"),
    ]:
        output = project.cli(*words).fails()
        assert message in output
        assert "Traceback" not in output


def test_it_starts_without_torch_or_hydra(project):
    code = "import sys, dist_runtime.cli.main; print([name for name in ('torch', 'hydra') if name in sys.modules])"
    assert project.python("-c", code).succeeds().strip() == "[]"


@pytest.mark.slow
def test_resume_after_a_bug_fix_goes_on_from_the_checkpoint(project):
    project.app(TRAINS, top="def fault(rt, step):\n    assert step != 7")
    project.sweep("max_restarts=0", "+every=5").fails()
    project.app(TRAINS)
    assert "AssertionError" in project.cli("resume").fails()
    project.cli("resume", "--new-code").succeeds()
    assert [run["result"] for run in project.runs()] == [unbroken(1)]
    assert endings(project) == ["crash", "crash", "completed"]
    assert project.reports(attempt=2)[0]["step"] == 6
    assert "Nothing to resume" in project.cli("resume").succeeds()


def test_cancel_and_follow_from_another_terminal(project):
    project.app("print('up', cfg.x); report(x=cfg.x); cfg.x == 2 or time.sleep(1000)")
    sweep = project.sweep(f"ranks_per_node=2 {NO_TORCH}", "x=0,1,2")
    project.await_reports(2)
    following = project.cli("logs", "0", "--rank", "1", "-f")
    wait_for(lambda: "up 0" in following.output, "the log")
    assert project.states() == ["running", "pending", "pending"]
    assert "Nothing to resume" in project.cli("resume").succeeds()
    project.cli("cancel", "0", "1").succeeds()
    sweep.fails()
    following.succeeds()
    assert project.states() == ["cancelled", "cancelled", "completed"]
    assert not project.reports(x=1)
    assert project.cli("wait").process.wait() == 3


def test_damaged_files_are_named_and_the_other_runs_are_shown(project):
    project.app("return cfg.x")
    project.sweep(NO_TORCH, "x=0,1,2").succeeds()
    record = project.path / "sweep/.dist"
    os.truncate(record / "runs/0/status.json", 20)
    (record / "runs/1/status.json").write_text('{"format": 2}')
    for damaged in ("plans/0.json", "sweep.json"):
        whole = (record / damaged).read_bytes()
        os.truncate(record / damaged, 20)
        output = project.cli("status").succeeds()
        for words in (f"{damaged} is damaged", "0/status.json is damaged", "has format 2", "1 completed"):
            assert words in output
        project.cli("resume").fails()
        (record / damaged).write_bytes(whole)
    assert "Upgrade hydra-dist-launcher" in project.cli("resume", "1").fails()
    project.cli("resume", "0").fails()  # run 1 is still unreadable
    assert project.runs()[0]["result"] == 0
    (record / "sweep.json").write_text('{"format": 2}')
    assert "Upgrade hydra-dist-launcher" in project.cli("status").fails()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report(project):
    project.app(TRAINS, top=fault_once(f"raise OSError({NASTY!r})", rank=0), config="text: ''")
    project.sweep("", "+every=4", "+workers=0", f"text='{NASTY}'").succeeds()
    page = Page((project.path / project.cli("report").succeeds().strip()).read_text())
    assert page.text.count(NASTY) >= 3
    assert [tag for tag, attributes in page.tags if tag in ("script", "link") or "src" in attributes] == [
        "script"
    ]
    drawn = {attributes["class"] for tag, attributes in page.tags if tag == "i" and "title" in attributes}
    assert drawn >= {"queued", "starting", "training", "saving", "redone", "stop"}
    assert "Attempt 0: crash at step 5, saved at 4; rank 0 on" in page.text
    assert "% of" in " ".join(page.text.split())


def test_resume_chooses_by_an_added_key_and_refuses_one_that_is_the_launchers_too(project):
    project.app("return cfg.x")
    project.sweep(NO_TORCH, "+name=a", "+extra=1").succeeds()
    assert "Nothing to resume" in project.cli("resume", "+extra=1").succeeds()
    assert "name is a key of the app's and of" in project.cli("resume", "name=a", "--set", "x=2").fails()
