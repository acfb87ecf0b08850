"""How an app tells the benchmark what has happened."""

import json
import os
import time
from pathlib import Path


def busy_cpu_s() -> float:
    """Of the whole machine, so that every contender pays for SLURM's daemons and for all of its processes."""
    user, nice, system = Path("/proc/stat").read_text().split()[1:4]
    return (int(user) + int(nice) + int(system)) / os.sysconf("SC_CLK_TCK")


def note(event: str, **facts: object) -> None:
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "at": time.time(), "cpu_s": busy_cpu_s(), **facts}) + "\n")
