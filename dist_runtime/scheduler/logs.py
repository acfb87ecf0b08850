"""Where a job's streams go. The names are submitit's."""

from dataclasses import dataclass
from pathlib import Path

from dist_runtime.record.plan import Batch
from dist_runtime.system import files

_TAIL_BYTES = 2_000
_MOST_LOGS = 4


@dataclass(frozen=True)
class LogFolder:
    """`submitit_folder`: a fixed folder that is text, and below it a pattern with `%j`, `%A` or `%a`."""

    base: Path
    pattern: str

    @property
    def for_submitit(self) -> str:
        return str(self.base / self.pattern)

    def of_job(self, job_id: str) -> Path:
        array, _, index = job_id.partition("_")
        return self.base / self.pattern.replace("%j", job_id).replace("%A", array).replace("%a", index or "0")

    def batch_log(self, job_id: str) -> Path:
        return self.base / f"{job_id}_batch.log"

    def first_task_logs(self, job_id: str) -> list[Path]:
        return [self.of_job(job_id) / f"{job_id}_0_log.{stream}" for stream in ("out", "err")]

    def last_words(self, job_id: str) -> str:
        folder = self.of_job(job_id)
        tasks = sorted(folder.glob(f"{job_id}_*_log.err")) or sorted(folder.glob(f"{job_id}_*_log.out"))
        tails = [f"--- {path}\n{tail}" for path in (self.batch_log(job_id), *tasks) if (tail := _tail(path))]
        return "\n".join(tails[:_MOST_LOGS])


def log_folder_of(batch: Batch) -> LogFolder | None:
    """Where a batch's jobs write, or None if they have the terminal."""
    return LogFolder(Path(batch.logs[0]), batch.logs[1]) if batch.logs else None


def last_words_of(batch: Batch | None, job_id: str) -> str:
    """The end of the logs of one of a batch's jobs. Empty for a batch that has no log folder."""
    logs = log_folder_of(batch) if batch else None
    return logs.last_words(job_id) if logs else ""


def _tail(path: Path) -> str:
    return files.read_tail(path, _TAIL_BYTES).decode(errors="replace").strip()
