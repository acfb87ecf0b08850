"""A search on the digits, beside Hydra's Optuna sweeper on the stock launcher, and the time to draw a trial.

The peer is charged only for the nominal time of its steps, and we for the whole of our allocation. Steps
mostly wait, so where no trial is stopped early, five seeds share the machine.
"""

import itertools
import math
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks import rows
from benchmarks.lab import OURS, ROOT, STOCK, Lab, Turn
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT
from dist_runtime.record.status import RunStatus
from dist_runtime.search import space, tpe
from dist_runtime.search.trials import Trials
from dist_runtime.sweep.plan.search_keys import parse_search
from dist_runtime.system import files

ROLLING = "ours without early stopping"

_SPACE = ["+lr=tag(log,interval(1e-4,1e-1))", "+decay=tag(log,interval(1e-4,1))", "batch=choice(32,64,128)"]
_AT_ONCE, _TRIALS = 6, 72
_TRIALS_WITH_STOPPING = 216  # they take about half of the peer's time
_FEW_TRIALS = 30  # the peer's first ones, as a search of their own
_EPOCHS, _STEP_S = 27, 0.06
_FIRST_RUNG = 36  # in steps, so that trials are compared at equal cost; 3 epochs with the largest batch
_STAGGER_S = 10
_FIRST_SEED = 100  # the settings above were chosen on lower ones


@dataclass(frozen=True)
class _Outcome:
    ends: list[tuple[float, float]]  # each trial's final loss or NaN, and the slot-seconds used by then
    busy: float  # the share of the slots' time that went into trials, while some had yet to start

    @property
    def best(self) -> float:
        return min(loss for loss, _ in self.ends if not math.isnan(loss))

    @property
    def allocated_s(self) -> float:
        return max(used_s for _, used_s in self.ends)

    def first(self, trials: int) -> "_Outcome":
        return replace(self, ends=self.ends[:trials])

    def time_to(self, wanted: float) -> float:
        return min((used_s for loss, used_s in self.ends if loss <= wanted), default=math.inf)


def compare(lab: Lab, runs: int) -> Iterator[str]:
    found: dict[str, list[_Outcome]] = {}
    seeds = range(_FIRST_SEED, _FIRST_SEED + runs)
    for name in (STOCK, ROLLING, OURS):
        with ThreadPoolExecutor(1 if name == OURS else 5) as pool:
            found[name] = list(pool.map(_search, [lab] * runs, [name] * runs, seeds))
    busy = {name: [100 * each.busy for each in found[name]] for name in (OURS, ROLLING)}
    what = "Search: slots busy while trials remain"
    yield rows.row(what, rows.figures(busy, "%"), "", "at least 95%", statistics.median(busy[OURS]) >= 95)
    for trials in (_TRIALS, _FEW_TRIALS):
        peers = [peer.first(trials) for peer in found[STOCK]]
        shares = {
            name: [
                each.time_to(peer.best) / peer.allocated_s for each, peer in zip(outcomes, peers, strict=True)
            ]
            for name, outcomes in found.items()
        }
        what = f"Search: allocated time to the peer's best loss of {trials} trials, over the peer's"
        yield rows.bounded(what, "", shares, 0.33)
    losses = {name: [each.best for each in outcomes] for name, outcomes in found.items()}
    of_all = f"{_TRIALS} trials, and {_TRIALS_WITH_STOPPING} with early stopping"
    yield rows.row(f"Search: the best validation loss of {of_all}", rows.figures(losses, ""))
    totals = {name: [each.allocated_s for each in outcomes] for name, outcomes in found.items()}
    yield rows.row(f"Search: allocated time for {of_all}", rows.figures(totals, "s"))


def draw_table() -> Iterator[str]:
    yield "| Trials on record | Reading them all, once in a job | Drawing one |\n| --- | --- | --- |"
    search = parse_search({"seed": 0}, _SPACE).search
    for count in (250, 500, 1_000, 2_000):
        with tempfile.TemporaryDirectory() as folder:
            record = SweepRecord(Path(folder))
            for index in range(count):
                files.write(record.run(index).point_file, point := space.by_number(search, index))
                loss = abs(math.log(point.coordinates["+lr"] / 0.01))
                record.run(index).write_status(RunStatus(FORMAT, "completed", 0, "1", "1", [], result=loss))
            trials, seconds = Trials(record, search), []
            for turn in range(6):
                started = time.perf_counter()
                tpe.draw(search, trials.read(), count + turn) if turn else trials.read()
                seconds.append(time.perf_counter() - started)
        yield f"| {count:,} | {seconds[0]:.2f} s | {statistics.median(seconds[1:]):.2f} s |"


def _search(lab: Lab, name: str, seed: int) -> _Outcome:
    time.sleep(0 if name == OURS else seed % 5 * _STAGGER_S)
    with lab.turn("trial.py") as turn:
        shutil.copy(ROOT / "example_app/digits.py", turn.path)
        overrides = [*_SPACE, f"+epochs={_EPOCHS}", f"+seed={seed}", f"step_s={_STEP_S}", *_keys(name, seed)]
        turn.start(STOCK if name == STOCK else OURS, 1, 1, *overrides)
        started = math.nan if name == STOCK else _job_start(turn)
        for count in range(1, _n_trials(name), _AT_ONCE):  # the whole search is too long for one wait
            turn.await_note("ended", count)
        turn.await_note("done")
        print(f"The search of {name} with seed {seed} has ended.", file=sys.stderr)
        began, ended = turn.notes("began"), turn.notes("ended")
    if name == STOCK:
        used_s = itertools.accumulate(note["steps"] * _STEP_S for note in ended)
        return _Outcome(list(zip((float(note["loss"]) for note in ended), used_s, strict=True)), math.nan)
    first, last = began[0]["at"], began[-1]["at"]
    busy_s = sum(max(0, min(note["at"], last) - (note["at"] - note["seconds"])) for note in ended)
    ends = [(float(note["loss"]), (note["at"] - started) * _AT_ONCE) for note in ended]
    return _Outcome(ends, busy_s / ((last - first) * _AT_ONCE))


def _n_trials(name: str) -> int:
    return _TRIALS_WITH_STOPPING if name == OURS else _TRIALS


def _keys(name: str, seed: int) -> list[str]:
    keys = [f"n_jobs={_AT_ONCE}", f"n_trials={_n_trials(name)}"]
    if name == STOCK:
        return ["hydra/sweeper=optuna", *(f"hydra.sweeper.{key}" for key in (*keys, f"sampler.seed={seed}"))]
    keys += [f"seed={seed}", "metric=val/loss"]
    keys += [f"early_stopping.min_steps={_FIRST_RUNG}"] if name == OURS else []
    packed = [f"hydra.launcher.runs_at_once={_AT_ONCE}", "hydra.launcher.preload=[digits]"]
    return ["hydra/sweeper=dist_search", *packed, *(f"hydra.sweeper.{key}" for key in keys)]


def _job_start(turn: Turn) -> float:
    turn.await_note("began")
    question = ["squeue", "--noheader", f"--name={turn.path.name}", "--format=%S"]
    return float(turn.lab.run("env", "SLURM_TIME_FORMAT=%s", *question))
