"""A user's folder: an app in it, commands run there, and what they left behind."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import uuid

import psutil

from dist_runtime.record.folder import SweepRecord
from support import ROOT, wait_for

APP = """\
import json, os, signal, socket, sys, time, uuid
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig

import dist_runtime

HERE = Path(os.environ["TEST_PROJECT"])
RANK = int(os.environ.get("RANK", -1))


def report(**facts):
    draft = HERE / f"{{uuid.uuid4().hex}}.draft"
    draft.write_text(json.dumps({{"rank": RANK, "host": socket.gethostname(), **facts}}, default=str))
    draft.rename(HERE / "reports" / f"{{time.time_ns()}}-{{draft.stem}}.json")


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def is_asked_to_stop():
    from dist_runtime.rank import stopping

    agreement = stopping.listen()
    return agreement._needs_attention and (agreement._wants_stop or agreement._store.check(["stop"]))


def wait_for_file(name):
    wait_until((HERE / name).exists)


{top}


@hydra.main(config_path=".", config_name="config", version_base="1.3")
{decorator}
def main(cfg):
{body}


{start}
"""

DIST_SWEEP = os.path.join(os.path.dirname(sys.executable), "dist-sweep")
IMPORTABLE = [str(ROOT / "tests/plugins"), str(ROOT / "tests")]
GUARDED = 'if __name__ == "__main__":\n    main()'
# Apps that never import torch start sooner without the fork server's import.
NO_TORCH = "preload=false"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


class Command:
    def __init__(self, words, cwd, env):
        self._log = cwd / f"command-{uuid.uuid4().hex}.txt"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                words, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def succeeds(self):
        assert self.process.wait() == 0, self.output
        return self.output

    def fails(self):
        assert self.process.wait() != 0, self.output
        return self.output


class Project:
    def __init__(self, path, launcher="dist_local", prefix=()):
        self.path, self.launcher, self.prefix = path, launcher, list(prefix)
        self.env = {
            **os.environ,
            "TEST_PROJECT": str(path),
            "PYTHONPATH": ":".join(filter(None, [*IMPORTABLE, os.environ.get("PYTHONPATH")])),
        }
        self.commands = []
        (path / "reports").mkdir(parents=True)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def app(self, body, *, top="", decorator="", start=GUARDED, config="x: 0", name="app.py"):
        body = textwrap.indent(textwrap.dedent(body), "    ")
        source = APP.format(
            top=textwrap.dedent(top), decorator=decorator, body=body, start=textwrap.dedent(start)
        )
        self.write(self.write(name, source).with_name("config.yaml"), config)

    def start(self, *words, **env):
        command = Command([*self.prefix, *map(str, words)], self.path, self.env | env)
        self.commands.append(command)
        return command

    def python(self, *words, **env):
        return self.start(sys.executable, *words, **env)

    def cli(self, *words, **env):
        return self.start(DIST_SWEEP, *words, **env)

    def runs(self, *words):
        """As `dist-sweep status --json` has them."""
        return json.loads(self.cli("status", "--json", *words).succeeds().splitlines()[-1])["runs"]

    def states(self):
        return [run["state"] for run in self.runs()]

    def git(self, *words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", "-C", self.path, *identity, *words], text=True).strip()

    def sweep_arguments(self, keys="", *overrides):
        """`keys` are launcher keys, without their prefix and separated by spaces."""
        defaults = [f"hydra/launcher={self.launcher}", "hydra/sweeper=recording", "hydra.sweep.dir=sweep"]
        given = {override.partition("=")[0] for override in overrides}
        defaults = [default for default in defaults if default.partition("=")[0] not in given]
        return ["-m", *defaults, *(f"hydra.launcher.{key}" for key in keys.split()), *overrides]

    def sweep(self, keys="", *overrides, app="app.py", **env):
        return self.python(app, *self.sweep_arguments(keys, *overrides), **env)

    def reports(self, **having):
        """What the app passed to `report`, by rank and then by time."""
        rows = [json.loads(path.read_text()) for path in sorted(self.path.glob("reports/*.json"))]
        chosen = [row for row in rows if all(row.get(key) == value for key, value in having.items())]
        return sorted(chosen, key=lambda row: row["rank"])

    def await_reports(self, count, **having):
        def enough():
            ended = [command for command in self.commands if command.process.poll() is not None]
            rows = self.reports(**having)
            assert len(rows) >= count or ended != self.commands, self.commands[-1].output
            return len(rows) >= count and rows

        return wait_for(enough, f"{count} reports with {having}")

    def returns(self):
        return [json.loads(line) for line in (self.path / "returns.jsonl").read_text().splitlines()]

    def values(self):
        return [row["value"] for row in self.returns()]

    def status(self, index=0, sweep="sweep"):
        return SweepRecord(self.path / sweep).run(index).read_status()

    def processes(self):
        """Those that descend from this project's commands, wherever they are now."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == str(self.path):
                    found.append(process)
        return found

    def launcher_process(self):
        """The oldest, since a child that it forks for squeue looks the same until it has started."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if "app.py" in process.cmdline() and "python" in process.name():
                    found.append((process.create_time(), process.pid, process))
        return min(found)[-1]

    def assert_no_process_left(self):
        wait_for(lambda: not self.processes(), "every process of the run to end", timeout_s=30)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for command in self.commands:
            command.process.wait()
