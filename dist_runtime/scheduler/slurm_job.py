"""SLURM from inside a job: what is happening to it, and having its runs started again.

An error that is not a known refusal is retried for as long as the job lives.
"""

import contextlib
import functools
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from dist_runtime.record.plan import Batch
from dist_runtime.scheduler import commands, exclusion, job_view, relay, site
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.environment import CLUSTER_NAMES
from dist_runtime.scheduler.interface import AtLimit, Cancelled, JobView, Peer, Task, life_of
from dist_runtime.system import processes
from dist_runtime.system.hostlist import expand_hosts

log = logging.getLogger(__name__)

T = TypeVar("T")

_USUAL_KILL_WAIT_S = 30
_LONGEST_PAUSE_S = 10
_FIRST_TRIAL_S = 1  # without a config, a command searches DNS for many seconds of a notice
_PEERS_FIELDS = "JobArrayID:|,State:|,RestartCnt:|,Reason:|,Command:|"


class SlurmJob:
    """A SLURM job as its own supervisors see it."""

    is_foreground = False

    def __init__(self, env: Mapping[str, str], batch: Batch, relay_dir: Callable[[str], Path]) -> None:
        self._array_index = env.get("SLURM_ARRAY_TASK_ID")
        restarts = int(env.get("SLURM_RESTART_COUNT", 0))
        job_id = env["SLURM_JOB_ID"]
        if self._array_index is not None:
            # The last element has the array's own id, and that bare id would mean every element.
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{self._array_index}"
        self._relay_dir, self._has_reached_slurm = relay_dir(job_id), False
        self._trial_s = _FIRST_TRIAL_S
        self._asking, self._asked_at, self._answer = threading.Lock(), -math.inf, JobView("unknown")
        self._hidden = [*CLUSTER_NAMES, *batch.hidden_variables]
        cpus_on_node = int(env.get("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0)))
        self.task = Task(
            job_id=job_id,
            life=life_of(job_id, restarts),
            restarts=restarts,
            position=int(self._array_index or 0),
            node_rank=int(env.get("SLURM_NODEID", 0)),
            local_id=int(env.get("SLURM_LOCALID", 0)),
            node_name=env.get("SLURMD_NODENAME") or socket.gethostname(),
            node_names=expand_hosts(env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]),
            cpus=int(env.get("SLURM_CPUS_PER_TASK") or cpus_on_node // batch.layout.tasks_per_node),
            cluster=env.get("SLURM_CLUSTER_NAME"),
        )

    def view(self) -> JobView:
        """Ask the controller what is happening to this job. Callers who come together share one answer."""
        called_at = time.monotonic()
        with self._asking:
            if self._asked_at <= called_at:
                self._asked_at, self._answer = time.monotonic(), self._view()
            return self._answer

    def peers(self) -> dict[str, Peer]:
        try:
            answer = self._run(
                "squeue",
                "--noheader",
                "--all",
                "--array",
                f"--user={os.getuid()}",
                "-O",
                _PEERS_FIELDS,
                timeout_s=15,
            )
        except SlurmError as error:
            log.warning("SLURM does not list the sweep's other jobs (%s)", error)
            return {}
        rows = ([field.strip() for field in row] for row in commands.rows_in(answer, 5))
        return {
            job_id: Peer(
                life_of(job_id, restarts),
                Path(script.removesuffix("|")),
                is_pending=state == "PENDING",
                is_running=state == "RUNNING",
                is_held=reason == "JobHeldUser",
            )
            for job_id, state, restarts, reason, script in rows
        }

    def cancel_pending(self, job_ids: list[str]) -> None:
        with contextlib.suppress(SlurmError):  # one that starts all the same ends at once
            self._run("scancel", "--quiet", "--state=PENDING", *job_ids)

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        is_accepted = functools.partial(exclusion.is_accepted, self._run, batch, script)
        can_be_tested = functools.cache(lambda: is_accepted([]))  # not at a submit limit, nor at some sites

        def fits(some: list[str]) -> bool:
            if is_accepted(some):
                return True
            excluded = exclusion.with_users_own(batch.exclude, some)
            return not can_be_tested() and exclusion.has_enough_alike(
                self._run, self.task.job_id, self.task.node_names, excluded
            )

        return exclusion.avoidable(nodes, fits)

    def keep_others_off(self, nodes: list[str], batches: Mapping[Path, Batch]) -> None:
        try:
            exclusion.update_pending(self._run, batches, functools.partial(self.avoidable, nodes))
        except (SlurmError, ValueError) as error:
            log.warning("Other runs of the sweep may get a bad node: %s", error)

    def carry_on(self, batch: Batch, script: Path, avoided: list[str], *, prefers_successor: bool) -> str:
        """Requeue this job, or else submit a held successor. Returns the id of the job that goes on.

        Raises:
            Cancelled: The user was quicker.
            AtLimit: Only a successor would do, and the site has no room for one.
            SlurmError: SLURM takes no job.
        """
        if prefers_successor and self._await_view().phase == "running":
            try:
                return self._submit_successor(batch, script, avoided, most_errors=3)
            except SlurmError as error:
                log.warning("SLURM takes no successor (%s); requeueing this job", error)
        refusal = None
        try:
            # Plain `requeue` would bring a cancelled job back. This form exits 0 whether or not it acts.
            _insist(lambda: self._run("scontrol", "requeue", "Incomplete", self.task.job_id))
        except SlurmError as error:
            refusal = error
        view = self._await_view()
        if view.phase == "requeued" or (view.phase == "unknown" and refusal is None):
            if avoided:
                # SLURM allows this only while a job is pending, as ours is from the moment of its requeue.
                nodes = exclusion.with_users_own(batch.exclude, avoided)
                self._do_or_warn("scontrol", "update", f"JobId={self.task.job_id}", f"ExcNodeList={nodes}")
            return self.task.job_id
        if view.cause == "cancelled":
            raise Cancelled
        if view.phase == "unknown" and refusal is not None:
            raise refusal  # an earlier try may have worked, and a successor would then double the run
        log.info("This job cannot be requeued (%s); submitting a successor", refusal or "it is ending")
        try:
            return self._submit_successor(batch, script, avoided)
        except SlurmError as error:
            raise AtLimit(error.submit_limit) if error.submit_limit else error from None

    def withdraw(self, successor: str) -> None:
        self._do_or_warn("scancel", successor)

    def give_way(self, successor: str) -> None:
        if self._await_view().cause == "cancelled":
            self.withdraw(successor)
            return
        self._do_or_warn("scontrol", "release", successor)
        self._do_or_warn("scancel", self.task.job_id)

    def _do_or_warn(self, *command: str) -> None:
        try:
            _insist(lambda: self._run(*command))
        except SlurmError as error:
            log.warning("`%s` failed: %s", " ".join(command), error)

    def _view(self) -> JobView:
        try:
            view = self._ask()
        except SlurmError as error:
            log.warning("SLURM does not say what is happening to this job (%s)", error)
            return JobView("unknown")
        # Only we can carry such a job on, and SLURM is about to kill us.
        if view.phase == "ending" and view.cause != "cancelled":
            return replace(view, kill_wait_s=self._kill_wait_s)
        return view

    def _ask(self) -> JobView:
        job = f"--jobs={self.task.job_id}"
        answer = self._run("squeue", "--noheader", "--states=all", job, "-O", job_view.FIELDS, timeout_s=15)
        try:
            return job_view.parse_view(answer, self.task.restarts)
        except ValueError as error:
            log.warning("%s", error)
            return JobView("unknown")

    def _await_view(self) -> JobView:
        with contextlib.suppress(SlurmError):
            return _insist(self._ask)
        return JobView("unknown")

    @functools.cached_property
    def _kill_wait_s(self) -> int:
        with contextlib.suppress(SlurmError, KeyError):
            return int(site.read_config(self._run)["KillWait"].split()[0])
        return _USUAL_KILL_WAIT_S

    def _submit_successor(
        self, batch: Batch, script: Path, avoided: list[str], most_errors: float = math.inf
    ) -> str:
        arguments = [
            *batch.sbatch_arguments,
            "--dependency=",  # it was met, and SLURM may have forgotten the jobs that it names
            *([] if self._array_index is None else [f"--array={self._array_index}"]),
            *([f"--exclude={exclusion.with_users_own(batch.exclude, avoided)}"] if avoided else []),
            *([f"--clusters={self.task.cluster}"] if batch.names_clusters and self.task.cluster else []),
            "--hold",
        ]

        def submit() -> str:
            job_id = self._find_successor(script)  # an earlier try may have worked, whatever it said
            if job_id is None and self._ask().cause != "cancelled":
                answer = self._run("sbatch", "--parsable", *arguments, os.fspath(script), timeout_s=None)
                job_id = self._in_our_place(commands.submission_in(answer).id)
            if job_id is None:
                raise Cancelled
            return job_id

        successor = _insist(submit, most_errors)
        if self._await_view().cause == "cancelled":
            self.withdraw(successor)
            raise Cancelled
        return successor

    def _find_successor(self, script: Path) -> str | None:
        """A job of our script and of our place in its array, which waits to be released."""
        ours = [f"--user={os.getuid()}", "--states=PENDING", "--array"]
        answer = self._run("squeue", "--noheader", *ours, "--format=%i|%r|%o")
        for job_id, reason, command in commands.rows_in(answer, 3):
            is_in_our_place = job_id == self._in_our_place(job_id.partition("_")[0]) != self.task.job_id
            if is_in_our_place and (reason, command) == ("JobHeldUser", str(script)):
                return job_id
        return None

    def _in_our_place(self, submitted_id: str) -> str:
        return submitted_id if self._array_index is None else f"{submitted_id}_{self._array_index}"

    def _run(self, *command: str, timeout_s: float | None = 60) -> str:
        # The relay dies with the batch script's node, so it is the second choice, and never a final one.
        if self._relay_dir.is_dir() and not self._reaches_slurm():
            try:
                return relay.run(self._relay_dir, command, timeout_s)
            except relay.NoAnswer:
                self._trial_s *= 4
                raise
        return self._run_here(*command, timeout_s=timeout_s)

    def _run_here(self, *command: str, timeout_s: float | None) -> str:
        # Some process trackers send the job's SIGTERM to our commands too.
        with processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
            return commands.run(*command, timeout_s=timeout_s, without=self._hidden)

    def _reaches_slurm(self) -> bool:
        """Whether our own commands work. A container may have them, and lack their config or munge."""
        if not self._has_reached_slurm:
            with contextlib.suppress(SlurmError):
                self._run_here("squeue", "--noheader", f"--jobs={self.task.job_id}", timeout_s=self._trial_s)
                self._has_reached_slurm = True
        return self._has_reached_slurm


def _insist(action: Callable[[], T], most_errors: float = math.inf) -> T:
    """Do what is safe to repeat, until it works, is refused, or has met so many errors that are no outage."""
    pause_s = 1
    while True:
        try:
            return action()
        except SlurmError as error:
            most_errors -= not error.is_outage or error.limits_new_jobs
            if error.is_refusal or most_errors <= 0:
                raise
            if pause_s == 1:
                log.warning("Trying again until SLURM answers: %s", error)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
