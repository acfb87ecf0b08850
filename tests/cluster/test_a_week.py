"""What a researcher does with one sweep, from its start to its last checkpoint's score."""

import csv
import io

import torch

from dist_runtime import load_checkpoint, load_results
from support import wait_for

APP = """
    import torch
    rt = dist_runtime.init()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr)
    checkpoints = dist_runtime.Checkpointer(
        {"model": model, "optimizer": optimizer}, every_steps=4, background=False, start_from=cfg.start_from
    )
    for step in checkpoints.steps(cfg.steps):
        loss = (model(torch.eye(4)) - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        dist_runtime.log_metrics({"loss": loss, "rate": optimizer.param_groups[0]["lr"]})
        if (cfg.lr, step, rt.attempt) == (0.1, 6, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        while not loss.isfinite() and not dist_runtime.should_stop(step):
            time.sleep(0.05)
        checkpoints.step()
    checkpoints.save(name="best")
    return {"final": loss.item()}
"""
KEYS = "runs_at_once=2 runs_per_job=4"


def test_a_week(cluster):
    cluster.app(APP, config="{lr: 0, steps: 12, start_from: null}")
    sweep = cluster.sweep(KEYS, "lr=1e-2,0.1,1e20")

    def diverges():
        runs = cluster.runs() if (cluster.path / "sweep/.dist/batches").exists() else []
        return [run["state"] for run in runs] == ["completed", "completed", "running"] and runs[2][
            "metrics"
        ].get("loss") == "Infinity"

    wait_for(diverges, "the live metrics")
    assert "! inf in loss" in cluster.cli("status", COLUMNS="80").succeeds()
    assert "Cancelled 1 of 1" in cluster.cli("cancel", "lr=100000000000000000000").succeeds()
    sweep.fails()
    rows = list(csv.DictReader(io.StringIO(cluster.cli("results", "--csv", "--sort", "final").succeeds())))
    assert [(row["lr"], row["state"]) for row in rows] == [
        ("0.1", "completed"),
        ("0.01", "completed"),
        ("1e+20", "cancelled"),
    ]
    assert cluster.runs()[1]["needs"]["memory_gb"] > 0.1

    assert "lacks 2" in cluster.sweep(f"{KEYS} extend=true", "lr=0.01,0.1,0.02,0.05").succeeds()
    assert [each["final"] for each in cluster.values()[-4:]] == [
        load_results(cluster.path / "sweep")[index]["result.final"] for index in (0, 1, 3, 4)
    ]
    assert "Nothing to resume" in cluster.cli("resume", "--failed").succeeds()

    cluster.cli("resume", "lr=0.1", "--set", "steps=20", "--wait").succeeds()
    best = cluster.runs()[1]
    assert (best["overrides"], best["changes"], best["step"]) == (["lr=0.1", "steps=20"], ["steps=20"], 20)
    assert [(each["ended_by"], each["first_step"]) for each in best["attempts"]] == [
        ("crash", 1),
        ("completed", 5),
        ("completed", 13),
    ]
    assert best["result"]["final"] < float(rows[0]["result.final"])
    history = load_results(cluster.path / "sweep", history=True)
    assert [row["step"] for row in history if row["index"] == 1] == list(range(20))

    source = cluster.path / "sweep/1/checkpoints"
    before = {path: path.read_bytes() for path in source.rglob("*") if path.is_file()}
    cluster.sweep(KEYS, "lr=0.2,0", "steps=24", "start_from=sweep/1", "hydra.sweep.dir=forks").succeeds()
    forks = load_results(cluster.path / "forks")
    assert [(row["rate"], len(row["checkpoint"]) > 0) for row in forks] == [(0.2, True), (0, True)]
    assert {path: path.read_bytes() for path in source.rglob("*") if path.is_file()} == before

    def score(path):
        step = load_checkpoint(path, {"model": (model := torch.nn.Linear(4, 1))})
        return step, (model(torch.eye(4)) - 1).square().mean().item()

    scores = [score(path) for path in (source / "best", forks[1]["checkpoint"], cluster.path / "forks/0")]
    assert [step for step, _ in scores] == [20, 24, 24]
    assert scores[0][1] == scores[1][1] > scores[2][1]
    assert cluster.cli("list").succeeds().count(" app ") == 3
