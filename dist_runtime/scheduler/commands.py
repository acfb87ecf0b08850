"""Running SLURM's commands."""

import re
import subprocess

from dist_runtime.record.plan import Submission
from dist_runtime.scheduler.environment import outside_any_job

_TRANSIENT = re.compile(
    "Socket timed out|Unable to contact slurm controller|temporarily un|Zero Bytes|Transport endpoint"
    "|connection failure|printed no job id|timed out after"
)


class SlurmError(RuntimeError):
    """A command failed. The message is what it said."""

    @property
    def may_pass(self) -> bool:
        return _TRANSIENT.search(str(self)) is not None


def run(*command: str, timeout_s: float | None = 60) -> str:
    """Run one of SLURM's commands outside any job's environment. Returns its output, or raises SlurmError."""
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
    return done.stdout + done.stderr * ("--test-only" in command)


def submission_in(answer: str) -> Submission:
    """Read what `sbatch --parsable` printed. Sites' wrappers print notices around it."""
    found = re.findall(r"^\s*(\d+)(?:;(\S+))?\s*$", answer, re.MULTILINE)
    if not found:
        raise SlurmError(f"sbatch printed no job id, only {answer!r}")
    return Submission(found[-1][0], found[-1][1] or None)
