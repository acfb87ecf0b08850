"""The start and the restart of one rank on this machine's GPU, beside torchrun. It needs no SLURM."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import rows
from benchmarks.lab import OURS, ROOT, TORCHRUN

_RUNS = 3
_COMMANDS = {
    OURS: ["gpu.py", "-m", "hydra/launcher=dist_local", "hydra.launcher.gpus_per_node=1"],
    TORCHRUN: [
        *("-m", "torch.distributed.run", "--max-restarts=1", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "gpu.py"),
    ],
}


def measure(contender: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ROOT / "benchmarks/apps", folder, dirs_exist_ok=True)
        command, began = [sys.executable, *_COMMANDS[contender], f"contender={contender}"], time.time()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
        if done.returncode != 0:
            sys.exit(f"{contender} failed:\n{done.stdout}{done.stderr}")
        first, second = (
            json.loads(line)["at"] for line in Path(folder, "notes.jsonl").read_text().splitlines()
        )
    return {"Command to first step": first - began, "Crash to next step": second - first}


def main() -> None:
    print(rows.HEADER)
    for what, samples in rows.in_turns(_RUNS, list(_COMMANDS), measure).items():
        print(rows.ratio(f"{what}, 1 GPU", "s", samples, {TORCHRUN: None}))


if __name__ == "__main__":
    main()
