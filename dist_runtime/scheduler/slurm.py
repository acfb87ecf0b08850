"""SLURM from the login node. It needs no accounting: squeue is the only question that it asks."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path

from dist_runtime.errors import Refusal
from dist_runtime.record import files
from dist_runtime.scheduler import commands, script

log = logging.getLogger(__name__)

_OVER = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_TAIL_BYTES = 2_000
_MOST_LOGS = 4


class SlurmScheduler:
    def __init__(self) -> None:
        if shutil.which("sbatch") is None:
            raise Refusal(
                "There is no SLURM here: sbatch is not on the PATH. Run this on a login node, "
                "or use hydra/launcher=dist_local to run the sweep on this machine."
            )
        self._started = time.monotonic()
        self._next_question = 0.0
        self._is_unreachable = False
        self._log_folders: set[script.LogFolder] = set()
        self._clusters: set[str] = set()

    def submit(self, request: script.Request, script_file: Path, count: int) -> list[str]:
        request.logs.base.mkdir(parents=True, exist_ok=True)
        files.write_bytes(script_file, os.fsencode(script.render(request)))
        try:
            job_id = commands.sbatch(script_file, script.sbatch_arguments(request))
        except commands.SlurmError as error:
            raise Refusal(f"SLURM refused the job: {error}\n{_advice(str(error), request)}") from None
        self._log_folders.add(request.logs)
        if "clusters" in request.directives:
            self._clusters.add(str(request.directives["clusters"]))
        return [f"{job_id}_{position}" for position in range(count)] if request.is_array else [job_id]

    def pause(self) -> None:
        time.sleep(self._slowing(0.2, 5))

    def ended(self, job_ids: list[str]) -> dict[str, str]:
        if time.monotonic() < self._next_question:
            return {}
        self._next_question = time.monotonic() + self._slowing(2, 60)
        states = self._states()
        if states is None:
            return {}
        return {
            job_id: f"ended as {states[job_id]}" if job_id in states else "left the queue"
            for job_id in job_ids
            if job_id not in states or states[job_id] in _OVER
        }

    def last_words(self, job_id: str) -> str:
        paths = [
            path
            for logs in self._log_folders
            for path in (logs.batch_log(job_id), *_task_logs(logs.of_job(job_id), job_id))
        ]
        tails = [f"--- {path}\n{tail}" for path in paths if (tail := _tail(path))]
        return "\n".join(tails[:_MOST_LOGS])

    def _slowing(self, shortest_s: float, longest_s: float) -> float:
        """An interval that grows with the wait, and reaches its longest after ten minutes."""
        return min(longest_s, max(shortest_s, (time.monotonic() - self._started) * longest_s / 600))

    def _states(self) -> dict[str, str] | None:
        # By user and not by id: one id that SLURM has forgotten would fail the whole question.
        question = ["squeue", "--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}"]
        if self._clusters:
            question.append(f"--clusters={','.join(self._clusters)}")
        try:
            answer = commands.run(*question, "--format=%i|%T")
        except commands.SlurmError as error:
            if not self._is_unreachable:
                log.warning("SLURM does not answer; still waiting for the runs (%s)", error)
            self._is_unreachable = True
            return None
        self._is_unreachable = False
        rows = (line.strip().partition("|") for line in answer.splitlines())
        return {job_id: state for job_id, _, state in rows}


def _advice(error: str, request: script.Request) -> str:
    if "invalid partition" in error.lower():
        with contextlib.suppress(commands.SlurmError):
            known = ", ".join(commands.run("sinfo", "--noheader", "--format=%R").split())
            asked = request.directives.get("partition")
            return f"There is no partition {asked!r}. Set hydra.launcher.partition to one of: {known}."
    if "job array specification" in error:
        return "This site limits job arrays (MaxArraySize). Set hydra.sweeper.max_batch_size below the limit."
    if "Node count specification invalid" in error and "nodelist" in request.directives:
        return (
            "This SLURM takes every node of a nodelist. Name as many as you ask for, or use exclude instead."
        )
    if "Socket timed out" in error:
        return "The job may exist all the same: look in squeue before you submit again."
    asked = " ".join(f"{key}={value}" for key, value in sorted(request.directives.items()))
    return f"Change the hydra.launcher keys to what this site offers (see sinfo). The request was: {asked}"


def _task_logs(folder: Path, job_id: str) -> list[Path]:
    return sorted(folder.glob(f"{job_id}_*_log.err")) or sorted(folder.glob(f"{job_id}_*_log.out"))


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
