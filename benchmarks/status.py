"""The time and memory of `dist-sweep status`, on records of 1,000 and 10,000 completed runs."""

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
    "records.make_record(pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[2]))"
)


def measure(folder: str) -> tuple[float, float]:
    started = time.monotonic()
    command = [str(Path(sys.executable).with_name("dist-sweep")), "status", folder]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit("dist-sweep status failed")
    return time.monotonic() - started, usage.ru_maxrss / 1024


def table() -> Iterator[str]:
    yield "| `dist-sweep status` on | Time | Peak memory |\n| --- | --- | --- |"
    for runs in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", WRITE, folder, str(runs)], cwd=TESTS, check=True)
            seconds, megabytes = map(
                statistics.median, zip(*(measure(folder) for _ in range(5)), strict=True)
            )
        yield f"| {runs:,} runs | {seconds:.2f} s | {megabytes:.0f} MiB |"
