"""Large sweeps, beside the stock launcher."""

import os
from collections.abc import Iterator

from benchmarks import rows
from benchmarks.lab import OURS, STOCK, Lab


def submit(lab: Lab, runs: int) -> Iterator[str]:
    def measure(name: str) -> dict[str, float]:
        with lab.turn("submit.py") as turn:
            held = ["x=range(1000)", "+hydra.launcher.additional_parameters.hold=true"]
            turn.start(name, 1, 1, *held, *(["hydra.launcher.wait=false"] if name == OURS else []))
            seconds = turn.await_note("submitted")["seconds"]
            queued = lab.run("squeue", "--noheader", "--array", f"--name={turn.path.name}").splitlines()
            if len(queued) != 1000:
                raise RuntimeError(f"{name} has submitted {len(queued)} jobs")
            written = sum(
                path.lstat().st_size for path in turn.path.glob("multirun/**/*") if not path.is_dir()
            )
            return {"time": seconds, "bytes": written / 1e6}

    samples = rows.in_turns(runs, [OURS, STOCK], measure)
    yield rows.ratio("Submitting 1,000 runs: the launcher's own time", "s", samples["time"], {STOCK: 0.25})
    yield rows.ratio("Submitting 1,000 runs: written", "MB", samples["bytes"], {STOCK: 0.25})


def short_runs(lab: Lab, runs: int) -> Iterator[str]:
    def measure(name: str) -> dict[str, float]:
        at_once = 2 * (os.cpu_count() or 1)  # enough to keep every core busy
        keys = (
            ["runs_per_job=100", f"runs_at_once={at_once}"]
            if name == OURS
            else [f"array_parallelism={at_once}"]
        )
        with lab.turn("short.py") as turn:
            turn.start(name, 1, 1, "x=range(100)", *(f"hydra.launcher.{key}" for key in keys))
            turn.await_note("ran", 100)
            done = turn.await_note("done")
            return {"CPU": done["cpu_s"] - turn.cpu_at_start, "wall": done["at"] - turn.began}

    samples = rows.in_turns(runs, [OURS, STOCK], measure)
    yield rows.ratio("100 short runs, in one job against 100 jobs: CPU", "s", samples["CPU"], {STOCK: 0.12})
    yield rows.ratio("100 short runs: wall", "s", samples["wall"], {STOCK: None})
