"""Running SLURM's commands."""

import os
import subprocess
from pathlib import Path

from dist_runtime.scheduler.environment import outside_any_job


class SlurmError(RuntimeError):
    """A command failed. The message is what it said."""


def run(*command: str, timeout_s: float | None = 60) -> str:
    # A user's SQUEUE_* defaults would filter our jobs out of the answer.
    env = {name: value for name, value in outside_any_job().items() if not name.startswith("SQUEUE_")}
    if command[0] == "squeue":
        env["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]}: {error}") from error
    if done.returncode != 0:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout


def sbatch(script: Path, arguments: list[str]) -> str:
    """Submit, and return the job's id."""
    # No timeout: sbatch retries a busy controller by itself, and to end it could leave a job unknown.
    return job_id_in(run("sbatch", "--parsable", *arguments, os.fspath(script), timeout_s=None))


def job_id_in(answer: str) -> str:
    # Sites' wrappers print notices around the id, which may be followed by `;cluster`.
    ids = [word for line in answer.splitlines() if (word := line.partition(";")[0].strip()).isdecimal()]
    if not ids:
        raise SlurmError(f"sbatch printed no job id, only {answer!r}. Look in squeue before you submit again")
    return ids[-1]
