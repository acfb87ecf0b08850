"""One rank on this machine's GPU: its start and restart beside torchrun, and its saves. It needs no SLURM."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import inside, rows
from benchmarks.lab import OURS, ROOT, TORCHRUN

_RUNS = 3
_SAVES = 5
_LAUNCHER = ["-m", "hydra/launcher=dist_local", "hydra.launcher.gpus_per_node=1"]
_COMMANDS = {
    OURS: ["gpu.py", *_LAUNCHER],
    TORCHRUN: [
        *("-m", "torch.distributed.run", "--max-restarts=1", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "gpu.py"),
    ],
}


def _notes_of(*arguments: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "benchmarks/apps", folder, dirs_exist_ok=True)
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        if done.returncode != 0:
            sys.exit(f"{arguments} failed:\n{done.stdout}{done.stderr}")
        return list(map(json.loads, Path(folder, "notes.jsonl").read_text().splitlines()))


def _start_and_restart(contender: str) -> dict[str, float]:
    began = time.time()
    first, second = (note["at"] for note in _notes_of(*_COMMANDS[contender], f"contender={contender}"))
    return {"Command to first step": first - began, "Crash to next step": second - first}


def _saves() -> Iterator[str]:
    first, *turns = _notes_of("calls.py", *_LAUNCHER, "+what=saves", f"+runs={_SAVES}")
    times = {name: [note["times"][name] for note in turns] for name in turns[0]["times"]}
    late = _notes_of("calls.py", *_LAUNCHER, "+what=late_first_save")
    return inside.save_rows(times, first["stall_s"], late)


def main() -> None:
    print(rows.HEADER)
    for what, samples in rows.in_turns(_RUNS, list(_COMMANDS), _start_and_restart).items():
        print(rows.ratio(what, "s", samples, {TORCHRUN: None}), flush=True)
    for row in _saves():
        print(row, flush=True)


if __name__ == "__main__":
    main()
