"""Runs of unequal length on eight slots, beside other ways to have eight at once."""

import heapq
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks import rows
from benchmarks.lab import OURS, ROOT, STOCK, Lab, Turn

JOBLIB, IN_ADVANCE = "joblib", "assigned in advance"

# From 2 s to 2 minutes, evenly spread over that range's logarithm, in a random order.
LENGTHS_S = random.Random(0).sample([2 * 60 ** (number / 63) for number in range(64)], 64)

_SLOTS = 8
_JOBLIB_PLUGIN = ROOT / ".venv/joblib-launcher"  # apart, or every other contender would pay for its scan


def compare(lab: Lab, runs: int) -> Iterator[str]:
    if not _JOBLIB_PLUGIN.exists():
        install = [
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            str(_JOBLIB_PLUGIN),
            "hydra-joblib-launcher",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def measure(name: str) -> dict[str, float]:
        with lab.turn("waiting.py") as turn:
            (turn.path / "lengths.json").write_text(json.dumps(LENGTHS_S))
            _start(turn, name)
            wall_s = turn.await_note("done")["at"] - turn.began
            began, ended = ([note["at"] for note in turn.notes(event)] for event in ("began", "ended"))
            # From a queue, each later run takes the slot that came free first.
            gaps = [start - end for start, end in zip(sorted(began)[_SLOTS:], sorted(ended), strict=False)]
            return {"wall": wall_s} | ({} if name == IN_ADVANCE else {"gap": statistics.fmean(gaps)})

    samples = rows.in_turns(runs, [OURS, STOCK, JOBLIB, IN_ADVANCE], measure)
    best_s = _best_schedule_s()
    what = f"{len(LENGTHS_S)} runs on {_SLOTS} slots, over the best schedule in their order ({best_s:.0f} s)"
    shares = {name: [wall_s / best_s for wall_s in found] for name, found in samples["wall"].items()}
    yield rows.bounded(what, "", shares, 1.05)
    yield rows.bounded("A slot's idle time between two of those runs", "s", samples["gap"], 0.5)


def _start(turn: Turn, name: str) -> None:
    points = f"x=range({len(LENGTHS_S)})"
    if name == JOBLIB:
        command = ["waiting.py", "-m", "hydra/launcher=joblib", f"hydra.launcher.n_jobs={_SLOTS}", points]
        turn.start_python(command, PYTHONPATH=str(_JOBLIB_PLUGIN))
        return
    keys = {
        OURS: [f"runs_at_once={_SLOTS}", f"runs_per_job={len(LENGTHS_S)}"],
        STOCK: [f"array_parallelism={_SLOTS}"],
        IN_ADVANCE: [f"runs_per_job={len(LENGTHS_S) // _SLOTS}"],
    }[name]
    turn.start(STOCK if name == STOCK else OURS, 1, 1, points, *(f"hydra.launcher.{key}" for key in keys))


def _best_schedule_s() -> float:
    """How long it takes if each run begins at the very moment that a slot is free."""
    free_at = [0.0] * _SLOTS
    for length_s in LENGTHS_S:
        heapq.heapreplace(free_at, free_at[0] + length_s)
    return max(free_at)
