"""Warnings about a result reach the terminal, `status` and the report, once each."""

import signal

from support import wait_for
from support.project import NO_TORCH

UNEQUAL_AND_UNSAVED = """
    from dist_runtime.rank import warnings
    rt = dist_runtime.init()
    warnings.warn("Mind <this>.")
    checkpoints = dist_runtime.Checkpointer({"stats": {}})
    for step in range(checkpoints.restore(), 4 + rt.rank * rt.attempt):
        if (cfg.x, rt.attempt, step) == (1, 0, 1):
            report()
            wait_until(is_asked_to_stop)
        checkpoints.step()
"""


def test_each_warning_shows_once_in_each_place(project):
    project.app(UNEQUAL_AND_UNSAVED)
    sweep = project.sweep("ranks_per_node=2", "x=0,1")
    project.await_reports(2)
    sweep.process.send_signal(signal.SIGUSR2)
    terminal, status = sweep.succeeds(), project.cli("status").succeeds()
    project.cli("report", "--output", "report.html").succeeds()
    report = (project.path / "report.html").read_text()
    for words, runs in {"Mind ": 2, "no checkpoint holds the last steps": 2, "unequal numbers": 1}.items():
        assert [text.count(words) for text in (terminal, status, report)] == [runs, 1, 1], terminal
    assert "Warning in runs #0, #1: Mind <this>." in status
    assert "Mind &lt;this&gt;." in report
    assert [len(run["warnings"]) for run in project.runs()] == [2, 3]


def test_a_warning_reaches_the_login_node_while_the_run_goes_on(cluster):
    cluster.app("from dist_runtime.rank import warnings; warnings.warn('Mind this.'); wait_for_file('seen')")
    sweep = cluster.sweep(f"nodes=2 {NO_TORCH}")
    wait_for(lambda: "Run #0 warning: Mind this." in sweep.output, "the warning")
    cluster.write("seen", "")
    assert sweep.succeeds().count("Mind this.") == 1
