"""A search that nobody watches."""

import json

import pytest

from support import slow, wait_for
from support.project import NO_TORCH

# Trials 4 and 5 stand still in their first attempt, until their jobs are taken from them.
APP = """
    number, attempt = HydraConfig.get().job.num, int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    report(number=number, x=cfg.x, attempt=attempt)
    assert number != 2, "a trial that fails"
    if number in (4, 5) and attempt == 0:
        time.sleep(1000)
    return (cfg.x - 0.3) ** 2
"""


@pytest.mark.parametrize(("first", "total"), [(9, 12), slow(24, 32)])
def test_trials_of_two_nodes_outlast_a_preemption_a_dead_node_and_a_failure_and_are_extended(
    own_cluster, first, total
):
    lab, project = own_cluster("--nodes", "5", "--gpus", "0")
    project.app(APP)

    def search(keys, n_trials):
        overrides = ["hydra/sweeper=dist_search", f"hydra.sweeper.n_trials={n_trials}", "x=interval(0,1)"]
        return project.sweep(f"nodes=2 exclusive=true {NO_TORCH} {keys}", *overrides).succeeds()

    assert "2 jobs, each with 1 run at once" in search("wait=false", first)
    wait_for(
        lambda: all(len(project.reports(number=number)) == 2 for number in (4, 5)), "both jobs to stand still"
    )
    preempted, doomed = project.reports(number=4), project.reports(number=5)
    lab.kill_node(doomed[1]["host"])
    lab.preempt(preempted[0]["host"])
    wait_for(
        lambda: all(each and each.is_finished for each in map(project.status, range(first))),
        "the search to end",
        300,
    )
    before = project.runs()
    assert [run["state"] for run in before] == ["completed"] * 2 + ["failed"] + ["completed"] * (first - 3)
    assert [[each["ended_by"] for each in before[index]["attempts"]] for index in (4, 5)] == [
        ["preemption", "completed"],
        ["node_failure", "completed"],
    ]
    wait_for(lambda: not lab.run("squeue", "-h", "-t", "RUNNING,PENDING"), "the jobs to end")

    assert f"of which it has {first}" in search("extend=true", total)
    status = json.loads(project.cli("status", "--json").succeeds())
    runs = status["runs"]
    assert (runs[:first], [run["warnings"] for run in runs]) == (before, [[]] * total)
    points = {(row["number"], f"x={row['x']}") for row in project.reports()}
    assert points == {(run["index"], *run["overrides"]) for run in runs}
    assert len({(row["number"], row["attempt"]) for row in project.reports()}) == total + 2
    best = status["search"]["best"]["value"]
    assert best == min(run["result"] for run in runs if run["state"] == "completed")
    if total == 32:  # the first ten points are random
        assert best < 0.01


@pytest.mark.slow
def test_a_search_and_its_extension_share_n_jobs_after_a_resume(cluster):
    cluster.app("wait_for_file('go'); return cfg.x")
    for keys, n_trials in (("", 3), ("extend=true", 6)):
        search = ["hydra/sweeper=dist_search", f"hydra.sweeper.n_trials={n_trials}", "x=interval(0,1)"]
        cluster.sweep(f"{NO_TORCH} wait=false {keys}", *search).succeeds()
    cluster.cli("cancel").succeeds()
    wait_for(lambda: cluster.states() == ["cancelled"] * 6, "the trials to stop")
    cluster.write("go", "")
    cluster.cli("resume", "--wait").succeeds()
    assert len({run["job_id"] for run in cluster.runs()}) <= 2
