"""Choosing runs, and showing their results."""

import csv
import io
import json
import math
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner
from msgspec import structs
from rich.console import Console

from dist_runtime import load_results
from dist_runtime.cli import curves, main, selection
from dist_runtime.errors import UsageError
from dist_runtime.record.plan import FORMAT, Code, Group, Plan, Run, Submission
from dist_runtime.record.status import Attempt, RunStatus, Steps, Usage
from dist_runtime.sweep import changes, extend, overrides
from dist_runtime.sweep.status.needs import Needs, needs_of
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.table import make_table
from dist_runtime.system import files
from support.records import make_record


def views_with(*texts):
    return [RunState(Run(index, each.split(), "", str(index), {}, []), 0) for index, each in enumerate(texts)]


GRID = views_with(*(f"lr={lr} +seed={seed}" for lr in ("1e-3", "1.5") for seed in range(3)))


@pytest.mark.parametrize(
    ("words", "indices"),
    [
        ("0-3", [0, 1, 2, 3]),
        ("0,2-3 5", [0, 2, 3, 5]),
        ("lr=0.001", [0, 1, 2]),
        ("lr=1.5 seed=0,2", [3, 5]),
        ("seed=0 seed=1 1-3", [1, 3]),
        ("seed=range(1,3) lr=15e-1", [4, 5]),
    ],
)
def test_runs_are_named_by_number_range_and_override(words, indices):
    given = selection.split_words(words.split())
    assert [view.index for view in selection.choose(GRID, given.ranges, given.pairs)] == indices


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("0-9", "no run 9"),
        ("3-1", "runs backwards"),
        ("lr=2", "The values of lr are: 1e-3, 1.5"),
        ("rate=2", "The keys to choose by are: lr, seed"),
        ("lr=interval(0,1)", "does not list values"),
        ("lr=[", "no key with a value"),
        ("seed=range(1000000000)", "Give fewer"),
    ],
)
def test_a_choice_of_no_run_is_refused(words, message):
    def choose():
        given = selection.split_words(words.split())
        selection.choose(GRID, given.ranges, given.pairs)

    with pytest.raises(UsageError, match=message):
        choose()


def test_points_match_by_meaning_and_each_run_serves_once():
    views = views_with("a=1e-3 +b=x", "a=1 b=[1,2.0]", "a=true", "a='1'", "a=nan")
    points = ["b='x' ++a=0.001", "b=x a=0.001", "b=[1.0,2] a=5 a=1.0", "a=1", "a=True", 'a="1"', "a=nan"]
    found = extend.match(views, [each.split() for each in points], taken=[])
    assert [view and view.index for view in found] == [0, None, 1, None, 2, 3, 4]


def test_set_replaces_an_override_and_refuses_a_key_that_the_config_lacks(tmp_path):
    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra/config.yaml").write_text("{lr: 1, seed: 0, model: {width: 3}}")
    (tmp_path / ".hydra/hydra.yaml").write_text("hydra: {runtime: {choices: {data: small}}}")
    run = changes.changed(GRID[0].run, ["seed=7", "model.width=4", "data=large", "+new=1"], tmp_path)
    assert run.overrides == ["lr=1e-3", "+seed=7", "model.width=4", "data=large", "+new=1"]
    swapped = views_with("~db +db=x")[0].run
    assert changes.changed(swapped, ["lr=2", "db=y"], tmp_path).overrides == ["~db", "+db=y", "lr=2"]
    for text, words in (
        ("model.widht=4", "Did you mean model.width"),
        ("lr=1,2", "extend=true"),
        ("hydra.verbose=1", "cannot take"),
    ):
        with pytest.raises(UsageError, match=words):
            changes.changed(run, [text], tmp_path)


@pytest.fixture
def sweep(tmp_path):
    record = make_record(tmp_path, 3, completed=3, points=2)
    texts = [["lr=1e-3", "name='=1+1'", "state=[1,a]"], ["lr=-2", "name=b"], ["lr=5", "name='@x'"]]
    runs = [Run(index, each, str(tmp_path), str(index), {}, []) for index, each in enumerate(texts)]
    files.write(record.plan_file(1), Plan(1, 0, Code([]), [Group({}, runs)]))
    for index, result in enumerate([{"acc": 0.5, "more": {"n": 1}}, {"acc": "NaN"}, {"acc": 0.9}]):
        attempt = Attempt(0, "7", ["node01"], 1, 2, "completed")
        record.run(index).write_status(RunStatus(FORMAT, "completed", 0, "7", "7", [attempt], result=result))
    files.write(record.run(0).metrics_file, {"loss": math.inf, "lr": 0.25, "-x": 1})
    (tmp_path / "0/checkpoints/step-000000004").mkdir(parents=True)
    return tmp_path


def run(*words):
    done = CliRunner().invoke(main.main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_a_row_has_typed_overrides_the_last_metrics_and_the_result_spread_out(sweep):
    assert load_results(sweep)[0] == {
        "index": 0,
        "state": "completed",
        "lr": 0.001,
        "name": "=1+1",
        "overrides.state": [1, "a"],
        "loss": math.inf,
        "metrics.lr": 0.25,
        "-x": 1,
        "val/accuracy": None,
        "result": None,
        "result.acc": 0.5,
        "result.more.n": 1,
        "checkpoint": f"{sweep}/0/checkpoints/step-000000004",
    }
    assert load_results(sweep, history=True)[3] == {"index": 1, "step": 1, "loss": 0.5, "val/accuracy": 0.5}


def test_csv_has_no_formula_and_json_is_strict(sweep):
    rows = list(csv.DictReader(io.StringIO(run("results", sweep, "--csv", "--sort", "-acc"))))
    assert [(row["index"], row["name"], row["lr"]) for row in rows] == [
        ("2", "'@x", "5"),
        ("0", "'=1+1", "0.001"),
        ("1", "b", "-2"),
    ]
    assert "'-x" in rows[0]
    assert json.loads(run("results", sweep, "--json"), parse_constant=pytest.fail)[0]["loss"] == "Infinity"
    assert (
        json.loads(run("status", sweep, "--json"), parse_constant=pytest.fail)["runs"][0]["metrics"]["lr"]
        == 0.25
    )
    assert "result.acc" in run("results", sweep)
    assert "lr name state  3 runs: 3 completed" in run("list", sweep)


def test_status_and_results_read_no_history(sweep, monkeypatch):
    monkeypatch.setattr(curves.metrics, "_lines", pytest.fail)
    assert "! inf in loss" in run("status", sweep)
    assert len(load_results(sweep)) == 3


def test_the_table_stays_readable_at_80_columns():
    attempt = Attempt(0, "7", ["node01", "node02"], 0, steps=Steps(1, 101, 0, 100, 0, 0, expected=701))
    status = RunStatus(FORMAT, "running", 0, "7", "7", [attempt])
    logged = {f"layer_{number}/gradient_norm": 0.123456 for number in range(20)} | {
        "loss": 0.25,
        "val/loss": math.nan,
    }
    views = views_with(
        *(f"data=a_long_name_of_a_data_set lr={lr} batch_size=64" for lr in ("0.012345678901234", "1"))
    )
    views = [replace(view, state="running", status=status, metrics=logged) for view in views]
    (console := Console(width=80, file=io.StringIO())).print(make_table(views, 10, 80))
    header, _, first, *_ = console.file.getvalue().splitlines()
    assert first.split()[:2] == ["0", "lr=0.0123"]
    assert [words in first for words in ("running", "101", "10 min", "0.25", "! nan in val/", "data")] == [
        True
    ] * 5 + [False]
    assert header.split()[-4:] == ["left", "val/loss", "loss", "result"]


def test_what_a_run_needs_is_the_peak_of_its_attempts():
    gib = 2**30
    usages = [Usage(2 * gib, 30, 7 * gib, 24 * gib), Usage(3 * gib, 10, gib, 80 * gib), None]
    assert needs_of([Attempt(0, "7", [], 0, 10, usage=each) for each in usages]) == Needs(3, 3, 7, 3)


def test_a_run_that_diverges_does_not_flatten_the_other_curves():
    lines = {0: [(0, 2.0), (1, 1.0)], 1: [(0, 2.0), (1, 0.5)], 2: [(0, 2.0), (1, 1e30)]}
    chart = curves._chart("loss", lines)
    assert (chart.y, chart.path(2)) == (curves.Axis(0.5, 2), "M0 0L1000 -500")


def test_overrides_are_typed_as_hydra_types_them():
    for text in ("1", "-1", "1.5", "1e-3", "2.5e3", "0", "007", "1_000", "null", "a"):
        ours, hydras = overrides.as_values([f"x={text}"])["x"], overrides.parse(f"x={text}").value()
        assert (ours, type(ours)) == (hydras, type(hydras))


def test_runs_that_learn_stay_in_a_chart_of_runs_at_chance():
    lines = {index: [(0, 0.001), (9, end)] for index, end in enumerate([0.001, 0.001, 0.001, 0.7, 0.76])}
    assert curves._chart("accuracy", lines).y.high >= 0.76


def test_the_default_sweep_is_the_newest_made_and_neither_a_copy_nor_stray_metrics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_record(tmp_path / "made", runs=2, completed=2, points=2)
    shutil.copytree(tmp_path / "made", tmp_path / "zcopy", copy_function=shutil.copy)
    shutil.copytree(tmp_path / "made/0/logs", tmp_path / "logs")
    assert selection.open_sweep(None).sweep_state.record.sweep_dir == tmp_path / "made"
    assert [row["state"] for row in json.loads(run("results", "--json"))] == ["completed"] * 2
    with pytest.raises(UsageError, match="empty text"):
        selection.open_sweep("")


def test_wait_submits_nothing_for_a_copy_of_a_live_sweep(tmp_path):
    make_record(tmp_path / "made", runs=2, completed=1)
    shutil.copytree(tmp_path / "made", tmp_path / "copy")
    with pytest.raises(UsageError, match="This is a copy"):
        main._wait(selection.open_sweep(str(tmp_path / "copy")))


def test_results_name_a_damaged_record(tmp_path, caplog):
    (make_record(tmp_path, runs=2, completed=2).run(1).path / "status.json").write_text("{")
    assert len(load_results(tmp_path)) == 2
    assert "runs/1/status.json" in caplog.text


def test_logs_go_on_in_the_jobs_once_a_packed_run_is_resumed_alone(tmp_path):
    record = make_record(tmp_path, runs=1, completed=1)
    packed = structs.replace(record.read_batch(0), runs_per_job=2, logs=(str(tmp_path / "jobs"), "%j"))
    files.write(record.batch_file(0), packed)
    files.write(record.batch_file(1), structs.replace(packed, number=1, plan=1, runs_per_job=1))
    files.write(record.submission_file(1), Submission("8"))
    record.add_plan(Plan(1, 0, Code([]), [Group({}, packed.runs)]))
    attempts = [Attempt(0, "7", [], 0, 1, "crash"), Attempt(1, "8", [], 2, 3, "completed")]
    record.run(0).write_status(RunStatus(FORMAT, "completed", 1, "7", "8", attempts))
    for name, text in {
        "0/logs/rank0.log": "packed ",
        "jobs/7/7_0_log.out": "others ",
        "jobs/8/8_0_log.out": "alone",
    }.items():
        files.write_bytes(tmp_path / name, text.encode())
    shown = run("logs", tmp_path)
    assert ("packed" in shown, "others" in shown, "alone" in shown) == (True, False, True)
