"""The share of ten minutes that goes into steps which are kept, with a crash every minute.

Steps mostly wait, as they would for a GPU. So all runs share the machine, each at its own second of the
minute, and restart while the others train.
"""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator

from benchmarks import rows
from benchmarks.lab import FORKING, OURS, STOCK, Lab, Turn
from benchmarks.lifecycle import kill_last_rank

_LENGTH_S, _CRASH_EVERY_S = 600, 60
_STEP_S, _STATE_MIB, _SAME_INTERVAL = 0.2, 32, 10
_CONTENDERS = (OURS, STOCK, FORKING)


def compare(lab: Lab, _runs: int) -> Iterator[str]:
    best = {name: _best_interval(lab, name) for name in _CONTENDERS}
    settings = {"the same": dict.fromkeys(_CONTENDERS, _SAME_INTERVAL), "each its own best": best}
    plans = [(name, every) for intervals in settings.values() for name, every in intervals.items()]
    shares = iter(_goodputs(lab, plans))
    for what, intervals in settings.items():
        found = {name: next(shares) for name in intervals}
        lead = found[OURS] - max(found[STOCK], found[FORKING])
        yield rows.row(
            f"Goodput with a crash every minute; save interval {what}",
            {name: f"{found[name]:.1%}, every {every} steps" for name, every in intervals.items()},
            f"{100 * lead:+.1f} points",
            "at least 95%, and ahead",
            found[OURS] >= 0.95 and lead > 0,
        )


def _start(turn: Turn, name: str, every: int) -> None:
    turn.start(name, 1, 2, f"step_s={_STEP_S}", f"+frozen_mib={_STATE_MIB}", f"every={every}")


def _best_interval(lab: Lab, name: str) -> int:
    """Young's: the root of twice a save's cost times the time between crashes."""
    with lab.turn("ddp.py") as turn:
        _start(turn, name, every=3)
        turn.await_note("step", 21)
        cost_s = statistics.median(note["stall_s"] for note in turn.notes("step") if note["step"] % 3 == 0)
    return max(1, round(math.sqrt(2 * cost_s * _CRASH_EVERY_S) / _STEP_S))


def _goodputs(lab: Lab, plans: list[tuple[str, int]]) -> list[float]:
    gap_s, began = _CRASH_EVERY_S / len(plans), time.monotonic()
    minutes = _LENGTH_S // _CRASH_EVERY_S
    rates, paces = [], []
    with contextlib.ExitStack() as stack:
        turns = [stack.enter_context(lab.turn("ddp.py")) for _ in plans]
        for minute in range(minutes + 1):
            for place, (turn, plan) in enumerate(zip(turns, plans, strict=True)):
                time.sleep(max(0, began + minute * _CRASH_EVERY_S + place * gap_s - time.monotonic()))
                if minute == 0:
                    _start(turn, *plan)
                elif minute < minutes:
                    kill_last_rank(turn)
                    if plan[0] == STOCK:  # it has no restarts, so it gets a user who never sleeps
                        turn.start_again()
                else:
                    steps = turn.notes("step")
                    rates.append(steps[-1]["step"] / (time.time() - turn.began))
                    paces.append(statistics.median(note["compute_s"] for note in steps))
    # From the command on. A step counts for what it takes the quickest contender when nothing holds it up.
    return [rate * min(paces) for rate in rates]
