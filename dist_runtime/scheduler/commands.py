"""Running SLURM's commands."""

import re
import subprocess
from collections.abc import Collection

from dist_runtime.record.plan import Submission
from dist_runtime.scheduler.environment import outside_any_job

_OUTAGE = re.compile(
    "Socket timed out|Unable to contact|temporarily un|Zero Bytes|Transport endpoint|connection failure"
    "|printed no job id|timed out after|Unexpected m|standby mode|[Aa]uthentication|Rate limit"
)
_LIMIT_ON_NEW_JOBS = re.compile("MaxJobCount|jobs per hour|unable to accept job")
_REFUSAL = re.compile(
    "invalid|unrecognized option|requires an argument|ambiguous|mutually exclusive|disabled|denied|permitted"
    "|violates|not available|not be satisfied|dependency problem|already (finish|complet)|pending"
    "|configuration source|No such file",
    re.IGNORECASE,
)
# The sentence that follows these names is the same for limits that no waiting lifts.
_SUBMIT_LIMIT = re.compile(r"\w*SubmitJob\w*")


class SlurmError(RuntimeError):
    """A command failed. The message is what it said. It may be neither an outage nor a known refusal."""

    @property
    def is_outage(self) -> bool:
        return self.limits_new_jobs or _OUTAGE.search(str(self)) is not None

    @property
    def limits_new_jobs(self) -> bool:
        """Whether it is an outage of sbatch alone, during which a requeue works."""
        return _LIMIT_ON_NEW_JOBS.search(str(self)) is not None

    @property
    def is_refusal(self) -> bool:
        """Whether the command is known to have done nothing, and to fail again if it is repeated now."""
        return not self.is_outage and bool(self.submit_limit or _REFUSAL.search(str(self)))

    @property
    def submit_limit(self) -> str:
        """The name of the limit on submitted jobs that it has met, if any."""
        found = _SUBMIT_LIMIT.search(str(self))
        return found[0] if found else ""


def run(*command: str, timeout_s: float | None = 60, without: Collection[str] = ()) -> str:
    """Run one of SLURM's commands outside any job's environment, and `without` these variables.

    Returns its output, or raises SlurmError.
    """
    # A user's defaults for squeue and sinfo would filter our jobs and nodes out of the answer.
    env = {
        name: value
        for name, value in outside_any_job().items()
        if not (name.startswith(("SQUEUE_", "SINFO_")) or name in without)
    }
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


def rows_in(answer: str, columns: int) -> list[list[str]]:
    """The lines of an answer that have this many fields between bars. Sites' wrappers print others too."""
    rows = (line.strip().split("|", columns - 1) for line in answer.splitlines())
    return [row for row in rows if len(row) == columns]


def submission_in(answer: str) -> Submission:
    """Read what `sbatch --parsable` printed. Sites' wrappers print notices around it."""
    found = re.findall(r"^\s*(\d+)(?:;(\S+))?\s*$", answer, re.MULTILINE)
    if not found:
        raise SlurmError(f"sbatch printed no job id, only {answer!r}")
    return Submission(found[-1][0], found[-1][1] or None)
