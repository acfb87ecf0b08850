"""The SLURM lab, and one contender's turn on it."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[1]
OURS, STOCK, TORCHRUN = "ours", "stock", "torchrun"
FORKING = "forking torchrun"  # with two flags that few use, its ranks inherit its own import of torch

_SCRIPT = str(ROOT / "tests/lab/slurm-lab")
_PATIENCE_S = 900


@dataclass(frozen=True)
class Lab:
    path: Path

    @property
    def prefix(self) -> list[str]:
        return [_SCRIPT, "run", str(self.path / "lab")]

    def run(self, *command: str) -> str:
        return subprocess.check_output([*self.prefix, *command], cwd="/", text=True)

    @contextlib.contextmanager
    def turn(self, app: str) -> Iterator["Turn"]:
        turn = Turn(self, Path(tempfile.mkdtemp(dir=self.path)), app)
        try:
            yield turn
        finally:
            turn.end()


@contextlib.contextmanager
def start_lab() -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as name:
        options = ["--cgroup", "--set", "MaxJobCount=100000"]
        subprocess.run([_SCRIPT, "up", f"{name}/lab", *options], stdout=sys.stderr, check=True)
        try:
            yield Lab(Path(name))
        finally:
            subprocess.run([_SCRIPT, "down", f"{name}/lab"], check=True)


class Turn:
    """A user's folder with one of the apps in it."""

    def __init__(self, lab: Lab, path: Path, app: str) -> None:
        self.lab, self.path, self._app = lab, path, app
        shutil.copytree(ROOT / "benchmarks/apps", path, dirs_exist_ok=True)
        self.began = self.cpu_at_start = 0.0
        self._command: subprocess.Popen[bytes] | None = None

    def start(self, contender: str, nodes: int, ranks: int, *overrides: str) -> None:
        """`ranks` is per node. Each rank has one CPU and one thread under every contender."""
        app = [self._app, f"contender={contender.split()[-1]}", *overrides]
        env = {"BENCHMARK_TURN": str(self.path), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}
        if contender in (TORCHRUN, FORKING):
            flags = ["--start-method=fork", "--run-path"] if contender == FORKING else []
            words, env["PYTHONPATH"] = self._torchrun(nodes, ranks, [*flags, *app]), str(self.path)
        else:
            launcher, per_node = ("dist_slurm", "ranks") if contender == OURS else ("submitit_slurm", "tasks")
            keys = [f"nodes={nodes}", f"{per_node}_per_node={ranks}", f"name={self.path.name}"]
            words = [sys.executable, app[0], "-m", f"hydra/launcher={launcher}", *app[1:]]
            words += [f"hydra.launcher.{key}" for key in keys]
        self._begin(words, env)

    def start_python(self, arguments: list[str], **env: str) -> None:
        """Start Python with these arguments on the login node."""
        self._begin(
            [sys.executable, *arguments], {"BENCHMARK_TURN": str(self.path), "OMP_NUM_THREADS": "1", **env}
        )

    def _begin(self, words: list[str], env: dict[str, str]) -> None:
        self._words, self._env = [*self.lab.prefix, *words], os.environ | env
        self.began, self.cpu_at_start = time.time(), sum(psutil.cpu_times()[:3])
        self._run_command()

    def start_again(self) -> None:
        self._stop()
        self._run_command()

    def _run_command(self) -> None:
        with (self.path / "command.log").open("w") as log:
            self._command = subprocess.Popen(
                self._words, cwd=self.path, env=self._env, stdout=log, stderr=log
            )

    def _torchrun(self, nodes: int, ranks: int, app: list[str]) -> list[str]:
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--standalone",
        ]
        torchrun += ["--max-restarts=100", "--local-addr=127.0.0.1", "--rdzv-endpoint=127.0.0.1:0"]
        srun = ["srun", f"--cpus-per-task={ranks}", *torchrun, *app]
        shape = [f"--nodes={nodes}", f"--cpus-per-task={ranks}", f"--job-name={self.path.name}"]
        return ["sbatch", "--wait", *shape, "--output=job.log", "--wrap", shlex.join(srun)]

    def notes(self, event: str) -> list[dict[str, Any]]:
        path = self.path / "notes.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [note for note in map(json.loads, lines) if note["event"] == event]

    def await_note(self, event: str, count: int = 1) -> dict[str, Any]:
        return self.wait_for(lambda: self.notes(event)[count - 1 :])[0]

    def wait_for(self, condition: Callable[[], T], pause_s: float = 0.2) -> T:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            has_ended = self.has_ended()
            if value := condition():
                return value
            if has_ended or time.monotonic() > deadline:
                logs = [*self.path.glob("*.log"), *self.path.glob("multirun/*/*/.submitit/*/*.err")]
                sys.exit("".join(f"--- {path}\n{path.read_text()[-3000:]}" for path in logs))
            time.sleep(pause_s)

    def has_ended(self) -> bool:
        return self._command is not None and self._command.poll() is not None

    def processes(self) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("BENCHMARK_TURN") == str(self.path):
                    found.append(process)
        return found

    def end(self) -> None:
        self._stop()
        shutil.rmtree(self.path, ignore_errors=True)

    def _stop(self) -> None:
        while True:
            self.lab.run("scancel", f"--name={self.path.name}")
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            if not self.lab.run("squeue", "--noheader", f"--name={self.path.name}"):
                break
            time.sleep(0.2)
        if self._command is not None:
            self._command.wait()
