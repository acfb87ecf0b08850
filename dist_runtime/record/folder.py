"""Where everything is in a sweep folder."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from dist_runtime.record.plan import FORMAT, JOB_ID_MARK, Batch, Plan, Run, Sweep
from dist_runtime.record.status import RunStatus
from dist_runtime.system import disk, files

RECORD_NAME = ".dist"
LOGS_NAME = "logs"

_BAD_FOR_S = 24 * 3600


@dataclass(frozen=True)
class JobRecord:
    """A folder that holds what concerns a whole job: that of its first run, or its own in a queue."""

    path: Path

    def meeting_file(self, life: str, slot: int = 0) -> Path:
        return self.path / (f"meeting-{life}-{slot}.json" if slot else f"meeting-{life}.json")

    def claim_closing(self, life: str) -> bool:
        """Claim the right to say how this life of the job ends. True for one caller only."""
        return self._mark(f"closed-{life}")

    def is_closed(self, life: str) -> bool:
        return self._is_marked(f"closed-{life}")

    def _mark(self, name: str) -> bool:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            (self.path / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _is_marked(self, name: str) -> bool:
        try:
            files.read_bytes(self.path / name)
        except FileNotFoundError:
            return False
        return True


class RunRecord(JobRecord):
    """One run's folder in the record."""

    @property
    def result_file(self) -> Path:
        return self.path / "result.pkl"

    @property
    def metrics_file(self) -> Path:
        """The latest value of each metric."""
        return self.path / "metrics.json"

    @property
    def point_file(self) -> Path:
        return self.path / "point.json"

    def trace_file(self, rank: int) -> Path:
        return self.path / f"trace-{rank}.jsonl"

    def resolvers_file(self, attempt: int) -> Path:
        return self.path / f"resolvers-{attempt}.pkl"

    def read_status(self) -> RunStatus | None:
        try:
            return files.read_versioned(self.path / "status.json", RunStatus, FORMAT)
        except FileNotFoundError:
            return None

    def write_status(self, status: RunStatus) -> None:
        files.write(self.path / "status.json", status)

    def claim(self, plan: int, holder: str, after: int | str | None = None) -> str:
        """Claim the run for a job or one of its lives, and return the one that has it: the first to ask.

        It can be claimed again `after` a batch that has handed it back, or a life that is over.
        """
        link = self._owner_link(plan, after)
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(holder)  # a name and a content in one atomic step
        return disk.reread(lambda: os.readlink(link))

    def owner(self, plan: int, after: str | None = None) -> str | None:
        link = self._owner_link(plan, after)
        return disk.reread(lambda: os.readlink(link) if link.is_symlink() else None)

    def cancel(self, plan: int) -> None:
        self._mark(f"cancelled-{plan}")

    def is_cancelled(self, plan: int) -> bool:
        return self._is_marked(f"cancelled-{plan}")

    def sweep_up(self) -> None:
        """Remove what killed writers left. Only while none of the run's processes is writing."""
        for pattern in (
            ".status.json.*",
            ".result.pkl.*",
            ".metrics.json.*",
            ".meeting-*",
            "meeting-*",
            "resolvers-*",
        ):
            for leftover in self.path.glob(pattern):
                with contextlib.suppress(OSError):
                    leftover.unlink()

    def _owner_link(self, plan: int, after: int | str | None) -> Path:
        return self.path / (f"owner-{plan}" if after is None else f"owner-{plan}-{after}")


@dataclass(frozen=True)
class SweepRecord:
    """The record of a sweep: `.dist` in its folder."""

    sweep_dir: Path

    @property
    def path(self) -> Path:
        return self.sweep_dir / RECORD_NAME

    @property
    def sweep_file(self) -> Path:
        return self.path / "sweep.json"

    @property
    def function_file(self) -> Path:
        return self.path / "function.pkl"

    @property
    def callbacks_file(self) -> Path:
        return self.path / "callbacks.pkl"

    @property
    def bad_nodes_dir(self) -> Path:
        return self.path / "bad-nodes"

    @property
    def failed_starts_dir(self) -> Path:
        return self.path / "failed-starts"

    @property
    def queues_dir(self) -> Path:
        return self.path / "queues"

    def create(self) -> None:
        """Make the record's folders. Those that jobs fill come now, or NFS would remember them as missing."""
        self.path.mkdir(parents=True)
        for folder in (self.path / "runs", self.queues_dir, self.bad_nodes_dir, self.failed_starts_dir):
            folder.mkdir()

    @property
    def sweeper_file(self) -> Path:
        return self.path / "sweeper.json"

    def rung_dir(self, rung: int) -> Path:
        return self.path / "rungs" / str(rung)

    def code_dir(self, name: str) -> Path:
        return self.path / "code" / name

    def plan_file(self, number: int) -> Path:
        return self.path / "plans" / f"{number}.json"

    def batch_file(self, number: int) -> Path:
        return self.path / "batches" / f"{number}.json"

    def script_file(self, number: int) -> Path:
        return self.batch_file(number).with_suffix(".sh")

    def submission_file(self, number: int) -> Path:
        return self.batch_file(number).with_suffix(".job")

    def relay_dir(self, job_id: str) -> Path:
        return self.path / f"relay-{job_id}"

    def run(self, index: int) -> RunRecord:
        return RunRecord(self.path / "runs" / str(index))

    def numbers(self, folder: Literal["plans", "batches", "runs"]) -> list[int]:
        stems = [name.removesuffix(".json") for name in files.names_in(self.path / folder)]
        return sorted(map(int, filter(str.isdecimal, stems)))

    def bad_nodes(self) -> list[str]:
        """The nodes that some run has found bad within the last day."""
        found = []
        with contextlib.suppress(OSError):
            for name in sorted(files.names_in(self.bad_nodes_dir)):
                found += [name] * (time.time() - (self.bad_nodes_dir / name).stat().st_mtime < _BAD_FOR_S)
        return found

    def mark_bad_node(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self.bad_nodes_dir.mkdir(exist_ok=True)
            (self.bad_nodes_dir / name).touch()

    def clear_bad_nodes(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self.bad_nodes_dir / name).unlink()

    def take_failed_start(self, job_id: str) -> str | None:
        """The node that the batch script has moved this job off, since Python did not start there."""
        with contextlib.suppress(OSError):
            node = os.fsdecode(files.read_bytes(self.failed_starts_dir / job_id)).strip()
            (self.failed_starts_dir / job_id).unlink()
            return node
        return None

    def read_sweep(self) -> Sweep:
        return files.read_versioned(self.sweep_file, Sweep, FORMAT)

    def add_plan(self, plan: Plan) -> bool:
        """Write a plan. False if another process has taken its number."""
        try:
            files.write(self.plan_file(plan.number), plan, exclusive=True)
        except FileExistsError:
            return False
        return True

    def read_batch(self, number: int) -> Batch:
        return files.read(self.batch_file(number), Batch)

    def output_dir(self, sweep: Sweep, run: Run, first_job_id: str) -> Path:
        return self.locate(sweep, output_dir(sweep, run, first_job_id))

    def is_home_of(self, sweep: Sweep) -> bool:
        """Whether this is where the sweep was made and its runs write, and not a copy or a later place."""
        return os.path.exists(sweep.folder) and self.sweep_dir.samefile(sweep.folder)

    def locate(self, sweep: Sweep, path: Path) -> Path:
        """Where a path is now, if the sweep folder has been moved."""
        return self.sweep_dir / path.relative_to(sweep.folder) if path.is_relative_to(sweep.folder) else path


def output_dir(sweep: Sweep, run: Run, first_job_id: str) -> Path:
    """The run's one folder for life."""
    path = os.path.join(sweep.cwd, run.sweep_dir, run.subdir)
    return Path(os.path.normpath(path.replace(JOB_ID_MARK, first_job_id)))


def rank_log(output_dir: Path, rank: int) -> Path:
    return output_dir / LOGS_NAME / f"rank{rank}.log"


def failure_log(output_dir: Path) -> Path:
    return output_dir / LOGS_NAME / "failure.log"


def stacks_log(output_dir: Path, attempt: int, number: int) -> Path:
    return output_dir / LOGS_NAME / f"stacks-{attempt}-{number}.log"


def flight_recorder_prefix(output_dir: Path, attempt: int) -> Path:
    return output_dir / LOGS_NAME / f"nccl-{attempt}-rank"
