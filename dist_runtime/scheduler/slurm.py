"""SLURM from the login node. It needs no accounting: squeue is the only question that it keeps asking."""

import contextlib
import logging
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Batch, Submission
from dist_runtime.scheduler import commands, script, site
from dist_runtime.scheduler.environment import CLUSTER_NAMES
from dist_runtime.scheduler.interface import ArrayTooLong, AtLimit, Queued, Scheduler, Unreachable
from dist_runtime.system import files

log = logging.getLogger(__name__)

_OVER = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# These count the user's own jobs. With none in the queue, no waiting lifts them.
_OWN_LIMITS = ("AssocMaxSubmitJobLimit", "QOSMaxSubmitJobPerUserLimit")
_PAUSES_S = (1, 2)  # before an error that we do not know counts as a refusal
_IDS_PER_COMMAND = 1_000
_SEXAGESIMAL = " If you wrote it as 12:00:00, put that in quotes, or YAML reads it as 43200."


def require_slurm() -> None:
    """Raise UsageError if this machine has no sbatch."""
    if shutil.which("sbatch") is None:
        raise UsageError(
            "There is no SLURM here: sbatch is not on the PATH. Run this on a login node, "
            "or use hydra/launcher=dist_local to run the sweep on this machine."
        )


class SlurmScheduler(Scheduler):
    """Submits, lists and cancels jobs, and asks less often the longer it has waited."""

    def __init__(self) -> None:
        self._started = self._woke = time.monotonic()
        self._next_question = 0.0
        self._is_unreachable = False

    def submit(self, request: script.Request, script_file: Path) -> Submission:
        """Write the script and submit it. After Unreachable a job may exist; after other errors none does."""
        request.logs.base.mkdir(parents=True, exist_ok=True)
        with _as_our_errors(request, script_file):
            for pause_s in _PAUSES_S:
                try:
                    return commands.submission_in(_sbatch(request, script_file, "--parsable"))
                except commands.SlurmError as error:
                    if error.is_outage or error.is_refusal:
                        raise
                time.sleep(pause_s)
                if found := self.find(script_file, os.getuid()):
                    return found
            return commands.submission_in(_sbatch(request, script_file, "--parsable"))

    def rehearse(self, request: script.Request, script_file: Path) -> str:
        """When SLURM would start the job. It raises as `submit` does, and queues nothing."""
        with _as_our_errors(request, script_file):
            return _sbatch(request, script_file, "--test-only").strip()

    def pause(self, meanwhile: Callable[[], object] = bool) -> None:
        # Reading the record takes about 1% of the time, so a small sweep's end is seen sooner.
        looked_s = time.monotonic() - self._woke
        time.sleep(min(self._slowing(0.2, 5), max(1, 100 * looked_s)))
        self._woke = time.monotonic()

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_question

    def look(self, jobs: Mapping[str, tuple[Batch, Submission]]) -> dict[str, Queued] | None:
        self._next_question = time.monotonic() + self._slowing(10, 60)
        clusters = sorted({submission.cluster for _, submission in jobs.values() if submission.cluster})
        try:
            answer = _squeue(
                {batch.author.uid for batch, _ in jobs.values()},
                "--array",
                "--format=%i|%T|%e|%r",
                *[f"--clusters={','.join(clusters)}"] * bool(clusters),
            )
        except commands.SlurmError as error:
            if not self._is_unreachable:
                log.warning("SLURM does not answer; going by the runs' own records (%s)", error)
            self._is_unreachable = True
            return None
        self._is_unreachable = False
        return {
            job_id: Queued(
                state,
                "" if reason == "None" else reason,
                state in _OVER,
                int(end) if end.isdecimal() else None,
            )
            for job_id, state, end, reason in commands.rows_in(answer, 4)
            if job_id in jobs
        }

    def find(self, script: Path, uid: int) -> Submission | None:
        try:
            found = re.findall(
                rf"^(\d+)\|{re.escape(str(script))}$", _squeue({uid}, "--format=%F|%o"), re.MULTILINE
            )
        except commands.SlurmError as error:
            raise Unreachable(str(error)) from None
        return Submission(min(found, key=int)) if found else None

    def cancel(self, jobs: Mapping[str, Submission]) -> None:
        by_cluster = defaultdict(list)
        for job_id, submission in jobs.items():
            by_cluster[submission.cluster].append(job_id)
        for cluster, ids in by_cluster.items():
            for start in range(0, len(ids), _IDS_PER_COMMAND):
                where = [f"--clusters={cluster}"] if cluster else []
                try:
                    commands.run("scancel", "--quiet", *where, *ids[start : start + _IDS_PER_COMMAND])
                except commands.SlurmError as error:
                    raise Unreachable(str(error)) from None

    def release(self, job_id: str, submission: Submission) -> None:
        where = [f"--clusters={submission.cluster}"] if submission.cluster else []
        try:
            commands.run("scontrol", *where, "release", job_id, without=CLUSTER_NAMES)
        except commands.SlurmError as error:
            log.warning("`scontrol release %s` failed: %s", job_id, error)

    def _slowing(self, shortest_s: float, longest_s: float) -> float:
        """An interval that grows with the wait, and reaches its longest after ten minutes."""
        return min(longest_s, max(shortest_s, (time.monotonic() - self._started) * longest_s / 600))


def _sbatch(request: script.Request, script_file: Path, option: str) -> str:
    files.write_bytes(script_file, script.encode(request))
    arguments = [option, *script.sbatch_arguments(request), os.fspath(script_file)]
    # No timeout, since it retries a busy controller by itself.
    return commands.run("sbatch", *arguments, timeout_s=None, without=request.hidden_variables)


@contextlib.contextmanager
def _as_our_errors(request: script.Request, script_file: Path) -> Iterator[None]:
    try:
        yield
    except commands.SlurmError as error:
        if error.is_outage:
            raise Unreachable(str(error)) from None
        if error.submit_limit and not _never_lifts(error.submit_limit, request, script_file):
            raise AtLimit(error.submit_limit) from None
        raise _meaning(str(error), request) from None


def _never_lifts(limit: str, request: script.Request, script_file: Path) -> bool:
    """Whether even one job meets a limit that none of the user's count against, as with a closed account."""
    if limit not in _OWN_LIMITS or request.is_array:
        return False
    where = []
    if limit.startswith("Assoc") and (account := request.directives.get("account") or site.default_account()):
        where.append(f"--account={account}")
    if clusters := request.directives.get("clusters") or os.environ.get("SBATCH_CLUSTERS"):
        where.append(f"--clusters={clusters}")
    try:
        live = commands.run("squeue", "--noheader", "--all", f"--user={os.getuid()}", *where, "--format=%i|")
        if commands.rows_in(live, 2):
            return False
        _sbatch(request, script_file, "--test-only")  # the last may have ended just now
    except commands.SlurmError as error:
        return error.submit_limit == limit
    return False


def send_warning(job_id: str, *, to_batch_script: bool) -> bool:
    """Signal a job as its time limit's warning would. False if SLURM does not take that just now."""
    with contextlib.suppress(commands.SlurmError):
        commands.run("scancel", "--signal=USR2", *["--batch"] * to_batch_script, job_id)
        return True
    return False


def time_limit_warning(request: script.Request) -> str:
    """A warning if the partition never grants the job's time limit.

    By default SLURM takes such a job, gives it a start time, and leaves it pending for ever.
    """
    asked, partition = request.directives.get("time"), request.directives.get("partition")
    with contextlib.suppress(commands.SlurmError):
        most = site.longest_job_min(site.read_partitions(), str(partition) if partition else None)
        if isinstance(asked, int) and asked > most:
            hint = _SEXAGESIMAL if asked >= 3600 and asked % 60 == 0 else ""
            return (
                f"Warning: the partition allows {most:.0f} minutes, so unless your QOS lifts that, these "
                f"jobs of {asked} minutes will never start. Lower hydra.launcher.timeout_min.{hint}"
            )
    return ""


def _squeue(users: set[int], *options: str) -> str:
    # By user and not by id: one id that SLURM has forgotten would fail the whole question.
    return commands.run(
        "squeue", "--noheader", "--all", "--states=all", f"--user={','.join(map(str, users))}", *options
    )


def _meaning(error: str, request: script.Request) -> Exception:
    if "job array specification" in error and request.is_array:
        with contextlib.suppress(commands.SlurmError, ValueError):
            return ArrayTooLong(site.longest_array(site.read_config()))
        return ArrayTooLong(1)
    return UsageError(f"SLURM refused the job: {error}\n{_advice(error, request)}")


def _advice(error: str, request: script.Request) -> str:
    given = {key: value for key, value in sorted(request.directives.items()) if value not in (None, False)}
    if "SubmitJob" in error or "invalid account" in error.lower():
        yours = ", ".join(site.accounts()) or "none that sacctmgr knows"
        return (
            f"The account ({given.get('account', 'your default one')}) or the QOS is unknown, closed or used "
            f"up. Set hydra.launcher.account. Yours are: {yours}."
        )
    if "invalid partition" in error.lower():
        with contextlib.suppress(commands.SlurmError):
            known = ", ".join(each["PartitionName"] for each in site.read_partitions())
            name = given.get("partition")
            return f"There is no partition {name!r}. Set hydra.launcher.partition to one of: {known}."
    if "Node count specification invalid" in error and "nodelist" in given:
        return (
            "This SLURM takes every node of a nodelist. Name as many as you ask for, or use exclude instead."
        )
    if "configuration source" in error:
        return "SLURM is not set up on this machine. Run this on a login node, or use dist_local."
    asked = " ".join(f"{key}={value}" for key, value in given.items())
    advice = f"Change the hydra.launcher keys to what this site offers. The request was: {asked}"
    with contextlib.suppress(commands.SlurmError):
        if re.search("node|memory|gres|generic resource|processors|cpu", error, re.IGNORECASE):
            return "\n  ".join([f"{advice}\nThe site has:", *site.kinds_of_node(given.get("partition"))])
    return advice
