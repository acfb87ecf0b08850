"""The time from a rank's crash to the next completed step, beside `torchrun --max-restarts`.

Both run the same app on one node, in turns. Where sbatch exists they run as SLURM jobs.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

APP = str(Path(__file__).resolve().with_name("crashing_app.py"))


def commands(ranks: int) -> dict[str, list[str]]:
    has_slurm = shutil.which("sbatch") is not None
    launcher = "dist_slurm" if has_slurm else "dist_local"
    srun = ["srun", f"--cpus-per-task={ranks}"] if has_slurm else []
    torchrun = [
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--max-restarts=1",
        "--rdzv-backend=c10d",
    ]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return {
        launcher: [
            sys.executable,
            APP,
            "-m",
            f"hydra/launcher={launcher}",
            f"hydra.launcher.ranks_per_node={ranks}",
        ],
        "torchrun": [*srun, sys.executable, "-m", *torchrun, APP, "hydra.run.dir=run"],
    }


def recovery_s(command: list[str]) -> float:
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        done = subprocess.run([*command, "+notes=."], cwd=folder, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(done.stdout + done.stderr)
        return float((folder / "recovered").read_text()) - float((folder / "crashed").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    contenders = commands(options.ranks)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.runs):
        for name, command in contenders.items():
            times[name].append(recovery_s(command))
    for name, seconds in times.items():
        print(f"{name}: median {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    ours, theirs = map(statistics.median, times.values())
    print(f"ratio: {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
