"""Optuna's TPE on a study that is rebuilt from the record for each trial.

It runs in a process of its own beside the supervisor, which thus stays small and responsive. Only those calls
of Optuna's are used that are the same from 2.10 on.
"""

import logging
import math
import os
import random
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.search import Dimension, Point, Search
from dist_runtime.search import space
from dist_runtime.search.trials import Trial, Trials, badness
from dist_runtime.system import files

STARTUP_TRIALS = 10  # as in Optuna


def main() -> None:
    """Answer each trial's number on stdin with its point. The arguments are a sweep and its batch."""
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    record = SweepRecord(Path(sys.argv[1]))
    if (search := record.read_batch(int(sys.argv[2])).search) is None:
        sys.exit("That batch is of no search.")
    trials = Trials(record, search)
    _import_optuna()
    for line in sys.stdin:
        answers.write(files.encode(draw(search, trials.read(), int(line))) + b"\n")


def needs_optuna(search: Search, trials: Sequence[Trial]) -> bool:
    """Whether enough trials have a value to learn from. Until then the points are random."""
    enough: int = search.sampler_options.get("n_startup_trials", STARTUP_TRIALS)
    return search.sampler == "tpe" and sum(trial.value is not None for trial in trials) >= max(1, enough)


def draw(search: Search, trials: Sequence[Trial], index: int) -> Point:
    """The point for a trial, given the others. It keeps away from those that are running."""
    optuna = _import_optuna()
    seed = random.Random(f"{search.seed} {index}").getrandbits(32)
    options = {"constant_liar": True, **search.sampler_options, "n_startup_trials": 0, "seed": seed}
    distributions = _suggest(optuna.create_study().ask(), search.space).distributions
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(**options))
    others = [trial for trial in trials if trial.state != "cancelled" and trial.index != index]
    # TPE needs only the order. As pruned trials, stopped ones would come after the running in Optuna 2.10.
    ranked = sorted(others, key=lambda trial: _standing(search, trial))
    places = {trial.index: place for place, trial in enumerate(ranked)}
    for trial in others:
        is_live, states = trial.state in ("pending", "running"), optuna.trial.TrialState
        outcome = {"state": states.RUNNING} if is_live else {"value": places[trial.index]}
        study.add_trial(
            optuna.trial.create_trial(params=trial.point.coordinates, distributions=distributions, **outcome)
        )
    return space.point_at(search.space, _suggest(study.ask(), search.space).params)


def _standing(search: Search, trial: Trial) -> tuple[float, float]:
    """A sort key: trials that ran to their end, stopped ones from the last rung down, and then the rest."""
    if trial.value is None or not math.isfinite(trial.value):
        return math.inf, 0
    if trial.stopped_at is None or search.early_stopping is None:
        return -math.inf, badness(search, trial.value)
    # By its step, a trial that logs seldom would have gone further than the others of its rung.
    return -search.early_stopping.rungs_until(trial.stopped_at), badness(search, trial.value)


def _suggest(trial: Any, dimensions: Sequence[Dimension]) -> Any:
    for each in dimensions:
        if each.kind == "choice":
            trial.suggest_categorical(each.key, list(range(len(each.choices))))
        elif each.kind == "float":
            trial.suggest_float(each.key, each.low, each.high, log=each.is_log)
        else:
            trial.suggest_int(each.key, each.low, each.high, log=each.is_log)
    return trial


def _import_optuna() -> Any:
    logging.getLogger("alembic").setLevel(logging.WARNING)  # it lists its plugins as Optuna imports it
    import optuna

    optuna.logging.set_verbosity(logging.WARNING)
    warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
    return optuna
