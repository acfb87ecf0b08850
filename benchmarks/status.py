"""The time and memory of `dist-sweep status` and `results`, on records of completed runs."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1] / "tests"
WRITE = (
    "import sys, pathlib, support.records as records; "
    "records.make_record(pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[2]), int(sys.argv[3]))"
)


def measure(verb: str, folder: str) -> tuple[float, float]:
    started = time.monotonic()
    command = [str(Path(sys.executable).with_name("dist-sweep")), verb, folder]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit(f"dist-sweep {verb} failed")
    return time.monotonic() - started, usage.ru_maxrss / 1024


def table() -> Iterator[str]:
    yield "| On | `status` | `results` |\n| --- | --- | --- |"
    for runs, points in ((1_000, 10_000), (10_000, 1)):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [sys.executable, "-c", WRITE, folder, str(runs), str(points)], cwd=TESTS, check=True
            )
            cells = " | ".join(_median_of_five(verb, folder) for verb in ("status", "results"))
        yield f"| {runs:,} runs with {points:,} point{'s' * (points > 1)} each | {cells} |"


def _median_of_five(verb: str, folder: str) -> str:
    seconds, megabytes = map(statistics.median, zip(*(measure(verb, folder) for _ in range(5)), strict=True))
    return f"{seconds:.2f} s, {megabytes:.0f} MiB"
