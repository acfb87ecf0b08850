"""The share of ten minutes that goes into steps which are kept, with a crash every minute."""

import math
import statistics
import time
from collections.abc import Iterator

from benchmarks import rows
from benchmarks.lab import FORKING, OURS, STOCK, Lab, Turn
from benchmarks.lifecycle import kill_last_rank

_LENGTH_S, _CRASH_EVERY_S = 600, 60
_STEP_S, _STATE_MIB = 0.2, 32
_MOST_RUNS = 3
_LOSSES = ("the start", "restarts", "steps done again", "saves and snapshots", "slower steps")


def compare(lab: Lab, runs: int) -> Iterator[str]:
    intervals = {OURS: "null", **{name: str(_best_interval(lab, name)) for name in (STOCK, FORKING)}}
    samples = rows.in_turns(
        min(runs, _MOST_RUNS), list(intervals), lambda name: _run(lab, name, intervals[name])
    )
    lost = {name: 100 - statistics.median(values) for name, values in samples["goodput"].items()}
    share = lost[OURS] / min(value for name, value in lost.items() if name != OURS)
    yield rows.row(
        "Goodput with a crash every minute",
        rows.figures(samples["goodput"], "%"),
        f"{share:.2f} of the best peer's lost time",
        "at least 97%; at most 0.5",
        lost[OURS] <= 3 and share <= 0.5,
    )
    for what in _LOSSES:
        yield rows.row(f"Of those {_LENGTH_S} s, lost to {what}", rows.figures(samples[what], "s"))


def _start(turn: Turn, name: str, every: str) -> None:
    turn.start(name, 1, 2, f"step_s={_STEP_S}", f"+frozen_mib={_STATE_MIB}", f"every={every}")


def _best_interval(lab: Lab, name: str) -> int:
    """Young's: the root of twice a save's cost times the time between crashes."""
    with lab.turn("ddp.py") as turn:
        _start(turn, name, every="3")
        turn.await_note("step", 21)
        cost_s = statistics.median(note["stall_s"] for note in turn.notes("step") if note["step"] % 3 == 0)
    return max(1, round(math.sqrt(2 * cost_s * _CRASH_EVERY_S) / _STEP_S))


def _run(lab: Lab, name: str, every: str) -> dict[str, float]:
    with lab.turn("ddp.py") as turn:
        _start(turn, name, every)
        for at_s in range(_CRASH_EVERY_S, _LENGTH_S, _CRASH_EVERY_S):
            time.sleep(turn.began + at_s - time.time())
            kill_last_rank(turn)
            if name == STOCK:  # it has no restarts, so it gets a user who never sleeps
                turn.start_again()
        time.sleep(turn.began + _LENGTH_S - time.time())
        return _account(turn)


def _account(turn: Turn) -> dict[str, float]:
    """Divide the time from the command to the last step. A step counts for its median time."""
    steps = turn.notes("step")
    firsts = [note["at"] for note in turn.notes("first step") if note["rank"] == 0]
    pace_s, total_s = statistics.median(note["compute_s"] for note in steps), steps[-1]["at"] - turn.began
    kept = steps[-1]["step"]
    lost = {
        "the start": firsts[0] - pace_s - turn.began,
        "restarts": sum(
            at - pace_s - max(note["at"] for note in steps if note["at"] < at) for at in firsts[1:]
        ),
        "steps done again": (len(steps) + len(firsts) - kept) * pace_s,
        "saves and snapshots": sum(note["stall_s"] for note in steps),
    }
    lost["slower steps"] = total_s - kept * pace_s - sum(lost.values())
    return {"goodput": 100 * kept * pace_s / total_s, **lost}
