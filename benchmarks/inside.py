"""The cost of our calls to a training loop. The turns are taken inside one job."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks import rows
from benchmarks.lab import OURS, Lab, Turn


def calls(lab: Lab, runs: int) -> Iterator[str]:
    with lab.turn("calls.py") as turn:
        turn.start(OURS, 1, 2, "+what=calls", f"+runs={runs}")
        times = _times(turn, runs, 1e6)
    flag = times.pop("flag")
    yield rows.bounded(
        "`log_metrics` with two numbers, its writing thread included",
        "us",
        {OURS: times.pop("log_metrics")},
        5,
    )
    for name, values in times.items():
        cost, share = statistics.median(values), statistics.median(flag) / statistics.median(values)
        yield rows.row(
            f"An idle `{name}`",
            rows.figures({OURS: values, "an all-reduced flag": flag}, "us"),
            f"1/{share:.0f}",
            "at most 2 us and 1/100",
            cost <= 2 and share >= 100,
        )


def save(lab: Lab, runs: int) -> Iterator[str]:
    with lab.turn("calls.py") as turn:
        turn.start(OURS, 1, 1, "+what=saves", f"+runs={runs}")
        times, first = _times(turn, runs, 1), turn.await_note("first save")["stall_s"]
    return save_rows(times, first, [_late_first_save(lab) for _ in range(runs)])


def save_rows(times: dict[str, list[float]], first_s: float, late: list[dict[str, Any]]) -> Iterator[str]:
    """The rows for periodic saves, for one at the first step, and for first saves that come later."""
    most = {"`torch.save` + fsync": 0.3, "one copy": 1.5}
    yield rows.ratio("Stall for a periodic save of 1 GiB", "s", times, most)
    what, copies = "Stall for an attempt's first periodic save of 1 GiB", {"one copy": times["one copy"]}
    yield rows.ratio(f"{what}, at its first step", "s", {OURS: [first_s], **copies}, {"one copy": 2})
    stalls = {
        OURS: [note["stall_s"] for note in late],
        **copies,
        "the longest stall before it": [note["longest_earlier_s"] for note in late],
    }
    yield rows.ratio(f"{what}, after 10 s of steps", "s", stalls, {"one copy": 2})


def _late_first_save(lab: Lab) -> dict[str, Any]:
    with lab.turn("calls.py") as turn:
        turn.start(OURS, 1, 1, "+what=late_first_save")
        return turn.await_note("first save")


def _times(turn: Turn, runs: int, scale: float) -> dict[str, list[float]]:
    names = turn.await_note("turn", runs)["times"]
    return {name: [scale * note["times"][name] for note in turn.notes("turn")] for name in names}
