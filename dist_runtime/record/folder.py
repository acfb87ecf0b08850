"""Where everything is in a sweep folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.record import files
from dist_runtime.record.plan import FORMAT, JOB_ID_MARK, Batch, Run, Sweep
from dist_runtime.record.status import RunStatus

RECORD_NAME = ".dist"
LOGS_NAME = "logs"


@dataclass(frozen=True)
class RunRecord:
    path: Path

    @property
    def result_file(self) -> Path:
        return self.path / "result.pkl"

    def meeting_file(self, life: str) -> Path:
        return self.path / f"meeting-{life}.json"

    def read_status(self) -> RunStatus | None:
        return files.read_if_present(self.path / "status.json", RunStatus)

    def write_status(self, status: RunStatus) -> None:
        files.write(self.path / "status.json", status)

    def claim_closing(self, life: str) -> bool:
        """True for one caller only, who then says how this life of the job ends and what follows it."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            (self.path / f"closed-{life}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def is_closed(self, life: str) -> bool:
        try:
            files.read_bytes(self.path / f"closed-{life}")
        except FileNotFoundError:
            return False
        return True

    def sweep_up(self) -> None:
        """Remove what killed writers left. Only while none of the run's processes is writing."""
        for pattern in (".status.json.*", ".result.pkl.*", ".meeting-*", "meeting-*"):
            for leftover in self.path.glob(pattern):
                leftover.unlink(missing_ok=True)


@dataclass(frozen=True)
class SweepRecord:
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

    def batch_file(self, number: int) -> Path:
        return self.path / "batches" / f"{number}.json"

    def script_file(self, number: int) -> Path:
        return self.batch_file(number).with_suffix(".sh")

    def run(self, index: int) -> RunRecord:
        return RunRecord(self.path / "runs" / str(index))

    def read_sweep(self) -> Sweep:
        found = files.read(self.sweep_file, dict).get("format")
        if found != FORMAT:
            raise files.DamagedRecord(
                f"{self.sweep_file} has format {found}, and this version reads format {FORMAT}. "
                "Use the same hydra-dist-launcher on the login node and in the job."
            )
        return files.read(self.sweep_file, Sweep)

    def read_batch(self, number: int) -> Batch:
        return files.read(self.batch_file(number), Batch)

    def read_batches(self) -> list[Batch]:
        return [files.read(path, Batch) for path in self.path.glob("batches/*.json")]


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
