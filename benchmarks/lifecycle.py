"""A job's start, its steps, its memory, a crash and a notice: one turn goes through them in that order."""

import contextlib
import os
import signal
import statistics
import time
from collections.abc import Iterator

import psutil

from benchmarks import rows
from benchmarks.lab import FORKING, OURS, STOCK, TORCHRUN, Lab, Turn

_STEP_S = 0.1
_NOT_PRELOADED = "ours without it"


def eight_ranks(lab: Lab, runs: int) -> Iterator[str]:
    def measure(name: str) -> dict[str, float]:
        with lab.turn("ddp.py") as turn:
            turn.start(name, 1, 8, f"step_s={_STEP_S}", "timed_steps=5")
            found = _start(turn, 8)
            timed = turn.await_note("timed")
            found["memory"] = _memory_mib(turn)
            if name != STOCK:
                found["crash"] = _crash_s(turn, 8)
            if name == OURS:
                found["notice"] = _notice_s(turn, 8)
                found["allowed"] = timed["step_s"] + timed["write_s"]
        return found

    samples = rows.in_turns(runs, [OURS, STOCK, TORCHRUN, FORKING], measure)
    for what, most in (("wall", {STOCK: 0.3, FORKING: 0.5}), ("CPU", {STOCK: 0.35, FORKING: 0.35})):
        yield rows.ratio(f"Command to first step, 8 ranks: {what}", "s", samples[what], most)
    yield rows.ratio("Crash to next step, 8 ranks", "s", samples["crash"], {TORCHRUN: 0.06, FORKING: 0.2})
    yield rows.ratio("Memory per node (PSS), 8 ranks", "MiB", samples["memory"], {STOCK: 1, FORKING: 1})
    notice, allowed = samples["notice"][OURS], samples["allowed"][OURS]
    beyond_s = statistics.median(notice) - statistics.median(allowed)
    yield rows.row(
        "Notice to 8 ranks saved and gone",
        rows.figures({OURS: notice, "a step and the write": allowed}, "s"),
        f"{beyond_s:+.2f} s",
        "at most +1 s",
        beyond_s <= 1,
    )


def one_rank(lab: Lab, runs: int) -> Iterator[str]:
    for nodes, shape in ((1, "1 rank"), (2, "2 nodes x 1 rank")):

        def measure(name: str, nodes: int = nodes) -> dict[str, float]:
            with lab.turn("ddp.py") as turn:
                turn.start(name, nodes, 1, f"step_s={_STEP_S}")
                return _start(turn, nodes)

        for what, samples in rows.in_turns(runs, [OURS, STOCK], measure).items():
            yield rows.ratio(f"Command to first step, {shape}: {what}", "s", samples, {STOCK: 1.15})


def two_ranks(lab: Lab, runs: int) -> Iterator[str]:
    def measure(name: str) -> dict[str, float]:
        with lab.turn("ddp.py") as turn:
            turn.start(name, 1, 2, "step_s=0.02", "timed_steps=200")
            return {"step": 1e3 * turn.await_note("timed")["step_s"], "crash": _crash_s(turn, 2)}

    samples = rows.in_turns(runs, [OURS, TORCHRUN, FORKING], measure)
    yield rows.ratio("Crash to next step, 2 ranks", "s", samples["crash"], {TORCHRUN: 0.25, FORKING: 0.25})
    yield rows.ratio("Step time, 2 ranks", "ms", samples["step"], {TORCHRUN: 1.01, FORKING: 1.01})


def under_lightning(lab: Lab, runs: int) -> Iterator[str]:
    def measure(name: str) -> dict[str, float]:
        with lab.turn("lightning_app.py") as turn:
            preload = ["hydra.launcher.preload=[lightning]"] if name == OURS else []
            turn.start(OURS if name == _NOT_PRELOADED else name, 1, 2, "step_s=0.02", "every=20", *preload)
            turn.await_note("under way", 2)
            return {"crash": _crash_s(turn, 2)}

    samples = rows.in_turns(runs, [OURS, _NOT_PRELOADED, TORCHRUN], measure)
    what = "Crash to next step under Lightning, 2 ranks, with `preload=[lightning]`"
    yield rows.ratio(what, "s", samples["crash"], {TORCHRUN: 0.25})


def kill_last_rank(turn: Turn) -> None:
    latest = max(reversed(turn.notes("first step")), key=lambda note: note["rank"])
    os.kill(_ranks(turn, [latest["pid"]])[0].pid, signal.SIGKILL)


def _start(turn: Turn, ranks: int) -> dict[str, float]:
    last = turn.await_note("first step", ranks)
    return {"wall": last["at"] - turn.began, "CPU": last["cpu_s"] - turn.cpu_at_start}


def _crash_s(turn: Turn, ranks: int) -> float:
    kill_last_rank(turn)
    killed = time.time()
    return float(turn.await_note("first step", 2 * ranks)["at"]) - killed


def _notice_s(turn: Turn, count: int) -> float:
    """From the signal that SLURM sends before a time limit."""
    ranks = _ranks(turn, [note["pid"] for note in turn.notes("first step")[-count:]])
    supervisor = ranks[0].parents()[1]
    checkpoints = "multirun/*/*/0/checkpoints/step-*"
    before, started = set(turn.path.glob(checkpoints)), time.time()
    supervisor.send_signal(signal.SIGUSR2)
    turn.wait_for(lambda: not any(rank.is_running() for rank in ranks), pause_s=0.01)
    seconds = time.time() - started
    if set(turn.path.glob(checkpoints)) <= before:
        raise RuntimeError("The ranks have gone without saving.")
    return seconds


def _memory_mib(turn: Turn) -> float:
    on_the_node = (each for each in turn.processes() if "SLURM_STEP_ID" in each.environ())
    return float(sum(each.memory_full_info().pss for each in on_the_node)) / 2**20


def _ranks(turn: Turn, pids: list[int]) -> list[psutil.Process]:
    """By the ids that they have on their node."""
    found = []
    for process in turn.processes():
        with contextlib.suppress(OSError, psutil.Error), open(f"/proc/{process.pid}/status") as status:
            inner = next(int(line.split()[-1]) for line in status if line.startswith("NSpid"))
            if inner in pids and "SLURM_STEP_ID" in process.environ():
                found.append(process)
    return found
