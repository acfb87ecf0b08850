"""A search's keys, points and decisions, as functions of the record."""

import math
import statistics
from collections import Counter
from unittest.mock import Mock

import pytest
import yaml

from dist_runtime.errors import UsageError
from dist_runtime.rank import objective
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.metrics import Line
from dist_runtime.record.plan import FORMAT, Code, Group, Plan, Run
from dist_runtime.record.status import RunStatus
from dist_runtime.search import halving, space, tpe
from dist_runtime.search.trials import RESULTS_NAME, Trial, Trials
from dist_runtime.sweep.plan.search_keys import parse_search
from dist_runtime.sweep.status import best
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system import files

SPACE = [
    "lr=tag(log,interval(1e-5,1e-1))",
    "+width=choice(128,'a,b',true)",
    "depth=int(interval(1,3))",
    "p=range(0,0.3,0.1)",
]
HALVING = {"metric": "loss", "early_stopping": {"min_steps": 10}}


def search_of(*arguments, **keys):
    return parse_search({"seed": 0, **keys}, arguments or SPACE).search


def test_random_points_follow_from_the_seed_and_the_number_and_fill_the_space():
    points = [space.by_number(search_of(), trial) for trial in range(200)]
    assert points[7] == space.by_number(search_of(n_jobs=9), 7) != space.by_number(search_of(seed=1), 7)
    found = {key: {point.values[key] for point in points} for key in ("+width", "depth", "p")}
    assert found == {"+width": {128, "a,b", True}, "depth": {1, 2, 3}, "p": {0, 0.1, 0.2, 0.3}}
    assert 2e-4 < statistics.median(point.values["lr"] for point in points) < 5e-3
    assert {point.overrides[1] for point in points} == {"+width=128", "+width='a,b'", "+width=True"}


def test_a_grid_has_each_point_once():
    asked = parse_search(
        {"sampler": "grid", "n_trials": 100, "params": {"a": "range(4)", "b": "1,2", "c": 1}}, ["b=x,y,z"]
    )
    points = [space.by_number(asked.search, trial).overrides for trial in range(asked.n_trials)]
    assert (sorted(points), asked.fixed) == ([[f"a={a}", f"b={b}"] for a in range(4) for b in "xyz"], ["c=1"])


def test_a_config_of_hydras_optuna_sweeper_carries_over():
    sampler = {
        "_target_": "optuna.samplers.TPESampler",
        "seed": 5,
        "n_startup_trials": 2,
        "multivariate": False,
    }
    search = search_of(seed=None, sampler=sampler, storage=None, study_name="mine", max_failure_rate=0.5)
    assert (search.sampler, search.seed, search.sampler_options["n_startup_trials"]) == ("tpe", 5, 2)


@pytest.mark.parametrize(
    ("arguments", "keys", "words"),
    [
        (["a=1"], {}, "nothing to search"),
        (["a=interval(1,0)"], {}, "lower end first"),
        (["a=tag(log,interval(0,1))"], {}, "above 0"),
        (["a=tag(Log,interval(1,2))"], {}, "The tag Log"),
        (["a=tag(log,range(1,9))"], {}, "on an interval"),
        (["a=tag(log,choice(1,9))"], {}, "on an interval"),
        (["a=range(3,1)"], {}, "has no values"),
        (["a=glob(*)"], {}, "Name the values"),
        (["a=interval(0,1)"], {"sampler": "grid"}, "A grid cannot hold"),
        ([], {"sampler": "cmaes"}, "tpe, random or grid"),
        ([], {"sampler": {"nope": 1}}, "TPESampler does not take"),
        ([], {"direction": ["minimize", "maximize"]}, "hydra.sweeper.direction"),
        ([], {"n_trials": 10**9}, "1 to 100,000"),
        ([], {"n_trails": 3}, "Did you mean n_trials"),
        ([], {"storage": "sqlite:///a.db"}, "storage=null"),
        ([], {"early_stopping": {"min_steps": 5}}, "Set hydra.sweeper.metric"),
        (
            [],
            {"metric": "loss", "early_stopping": {"min_steps": 5, "reduction_factor": 1}},
            "reduction_factor",
        ),
    ],
)
def test_refusals(arguments, keys, words):
    with pytest.raises(UsageError, match=words):
        search_of(*arguments, **keys)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_tpe_learns_from_trials_of_every_kind(direction):
    search, sign = search_of(**HALVING, direction=direction), 1 if direction == "minimize" else -1

    def trial(index):
        point = space.by_number(search, index)
        value = sign * abs(math.log10(point.values["lr"]) + 4)
        return [
            Trial(index, point, "completed", value, None),
            Trial(index, point, "completed", value, None),
            Trial(index, point, "completed", value, 50),
            Trial(index, point, "completed", math.nan, None),
            *(Trial(index, point, state, None, None) for state in ("running", "failed", "cancelled")),
        ][index % 7]

    trials = list(map(trial, range(140)))
    assert (tpe.needs_optuna(search, trials[:14]), tpe.needs_optuna(search, trials)) == (False, True)
    drawn = [tpe.draw(search, trials, index) for index in range(140, 149)]
    assert 2e-5 < statistics.median(point.values["lr"] for point in drawn) < 5e-4
    assert drawn[0] == tpe.draw(search, trials, 140)


def median_draw(search, outcomes):
    """Where TPE looks for `x` after trials with these x, states, values and steps at which they were stopped."""
    trials = [
        Trial(index, space.point_at(search.space, {"x": x}), *outcome)
        for index, (x, *outcome) in enumerate(outcomes)
    ]
    return statistics.median(tpe.draw(search, trials, index).values["x"] for index in range(100, 109))


def test_tpe_takes_no_running_trial_for_better_than_a_stopped_one():
    stopped = [(x / 30, "completed", x, 10) for x in range(20)]
    running = [(0.95, "running", None, None)] * 4
    assert median_draw(search_of("x=interval(0,1)", **HALVING), stopped + running) < 0.3


def test_tpe_keeps_away_from_running_trials_unless_it_is_told_not_to():
    ended = [(x / 30, "completed", x, None) for x in range(30)]
    running = [(0.03, "running", None, None)] * 20
    lying, honest = (search_of("x=interval(0,1)", sampler=each) for each in ("tpe", {"constant_liar": False}))
    assert median_draw(honest, ended + running) == median_draw(honest, ended) < 0.1
    assert median_draw(lying, ended + running) > 0.1


@pytest.mark.parametrize(("step", "is_preferred"), [(29, False), (30, True)])
def test_tpe_ranks_stopped_trials_by_their_rung_and_not_by_how_seldom_they_log(step, is_preferred):
    stopped = [(x / 30, "completed", x, 10) for x in range(20)]
    worse = [(0.95, "completed", 99, step)] * 3
    assert (median_draw(search_of("x=interval(0,1)", **HALVING), stopped + worse) > 0.5) == is_preferred


@pytest.mark.parametrize(
    ("value", "others", "stops"),
    [
        (5, [], False),
        (5, [4], True),
        (4, [4], False),
        (5, [4, 6, 7], False),
        (5, [3, 4, 7], True),
        (math.nan, [], True),
        (5, [math.nan] * 3, False),
    ],
)
def test_a_trial_goes_on_if_it_is_among_the_best_third(value, others, stops):
    assert halving.stops(search_of(**HALVING), value, others) == stops
    assert (
        halving.stops(search_of(**HALVING, direction="maximize"), -value, [-each for each in others]) == stops
    )


def test_a_decision_is_made_once(tmp_path):
    record, search = SweepRecord(tmp_path), search_of(**HALVING)
    assert [
        halving.Rungs(record, search).decide(index, 0, 10, value).stops
        for index, value in enumerate([5, 1, 3])
    ] == [False, False, True]
    assert [
        halving.Rungs(record, search).decide(index, 0, 10, value).stops for index, value in ((0, 9), (2, 0))
    ] == [False, True]


def test_the_best_is_kept_current_and_a_completed_trial_is_read_once(tmp_path, monkeypatch):
    record, search, read = SweepRecord(tmp_path), search_of("a=interval(0,1)"), Counter()
    trials, read_bytes = Trials(record, search), files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda path: read.update([path.name]) or read_bytes(path))
    for index, result in enumerate([3, "NaN", 1, 1, 2]):
        files.write(record.run(index).point_file, space.by_number(search, index))
        record.run(index).write_status(RunStatus(FORMAT, "completed", 0, "7", "7", [], result=result))
        trials.write_results()
    results = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert results == {
        "name": "dist_search",
        "best_params": space.by_number(search, 2).values,
        "best_value": 1,
        "best_trial": 2,
    }
    assert (read["status.json"], read["point.json"]) == (5, 5)


def test_a_trial_that_is_trained_further_is_read_again(tmp_path):
    record, search = SweepRecord(tmp_path), search_of("a=interval(0,1)")
    trials = Trials(record, search)
    files.write(record.run(0).point_file, space.by_number(search, 0))
    record.run(0).write_status(RunStatus(FORMAT, "completed", 0, "7", "7", [], result=3))
    trials.write_results()
    assert (trials.best().value, (tmp_path / RESULTS_NAME).exists()) == (3, True)
    run = Run(0, [], "", "", {}, [], changes=["steps=9"], changed_in=1)
    record.add_plan(Plan(1, 0, Code([]), [Group({}, [run], search)]))
    trials.write_results()
    assert (trials.best(), (tmp_path / RESULTS_NAME).exists()) == (None, False)
    record.run(0).write_status(RunStatus(FORMAT, "completed", 1, "7", "8", [], result=1))
    assert trials.best().value == 1


@pytest.mark.parametrize(("first_step", "rungs", "warnings"), [(10, [0], 0), (31, [0, 1], 1)])
def test_only_the_metrics_own_steps_tell_whether_it_comes_too_late(monkeypatch, first_step, rungs, warnings):
    monkeypatch.setattr(objective, "warnings", warned := Mock())
    supervisor = Mock(assignment=Mock(search=search_of(**HALVING), run=Run(0, [], "", "", {}, [])))
    lines = [Line(5000, {"train/loss": 1}), Line(first_step, {"loss": 1}), Line(first_step + 1, {"loss": 1})]
    assert [each.rung for each in objective.RungWatcher(supervisor).follow(lines)] == rungs
    assert warned.warn.call_count == warnings


@pytest.mark.parametrize(
    ("state", "metrics", "text"),
    [
        ("running", {}, ""),
        ("running", {"loss": math.nan}, ""),
        ("running", {"lr": 1, "Loss": 1}, "No trial has logged loss yet, but only Loss, lr"),
        ("completed", {"loss": math.nan}, "No trial is the best, since each that has completed has loss NaN"),
    ],
)
def test_a_search_says_why_it_has_no_best(state, metrics, text):
    status = RunStatus(FORMAT, state, 0, "7", "7", [])
    view = RunState(Run(0, [], "", "", {}, []), 0, state, status=status, metrics=metrics)
    assert best.summary(search_of(**HALVING), [view]) == text
