"""SLURM from inside a job. A signal never tells its cause, so we ask the controller."""

import contextlib
import functools
import logging
import os
import shutil
import signal
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from dist_runtime.record.plan import Batch
from dist_runtime.scheduler import commands, relay, site
from dist_runtime.scheduler.interface import Cancelled, JobView, Task
from dist_runtime.system import processes
from dist_runtime.system.hostlist import expand_hosts

log = logging.getLogger(__name__)

# Not TimeLeft: it ignores the end that a preemption's GraceTime sets.
_FIELDS = "State:|,Reason:|,RestartCnt:|,PreemptTime:|,EndTime:|"
_ALIVE = {"RUNNING", "SIGNALING", "CONFIGURING", "RESIZING", "SUSPENDED", "STOPPED"}
_MOST_TRIALS = 8
_USUAL_KILL_WAIT_S = 30
_OUTAGE_S = 900


def parse_view(line: str, restarts_at_start: int) -> JobView:
    """Read squeue's answer about our own job. Raises ValueError on any other text."""
    state, reason, restarts, preempt_time, end_time = (field.strip() for field in line.split("|")[:5])
    end = int(end_time) if end_time.isdecimal() else None
    preempted = int(preempt_time) if preempt_time.isdecimal() else None
    # A job that is on its way out shows COMPLETING whatever the cause; only a requeue counts up.
    if int(restarts) > restarts_at_start:
        return JobView("requeued", "preemption" if preempted else None)
    if state in _ALIVE:
        return JobView("running", "preemption" if preempted else None, end)
    if reason == "TimeLimit" or state == "TIMEOUT":
        return JobView("ending", "timeout")
    # Preemption stamps both times as it ends a job. scancel during the GraceTime leaves the earlier stamp.
    if state == "PREEMPTED" or (preempted and preempted == end):
        return JobView("ending", "preemption")
    if reason == "NodeDown" or state == "NODE_FAIL":
        return JobView("ending", "node_failure")
    return JobView("ending", "cancelled")


class SlurmJob:
    """A SLURM job as its own supervisors see it."""

    is_foreground = False

    def __init__(self, env: Mapping[str, str], tasks_per_node: int, relay_dir: Callable[[str], Path]) -> None:
        self._array_index = env.get("SLURM_ARRAY_TASK_ID")
        self._restarts = int(env.get("SLURM_RESTART_COUNT", 0))
        job_id = env["SLURM_JOB_ID"]
        if self._array_index is not None:
            # The last element has the array's own id, and that bare id would mean every element.
            job_id = f"{env['SLURM_ARRAY_JOB_ID']}_{self._array_index}"
        self._relay_dir = relay_dir(job_id)
        cpus_on_node = int(env.get("SLURM_CPUS_ON_NODE") or len(os.sched_getaffinity(0)))
        self.task = Task(
            job_id=job_id,
            life=f"{job_id}-{self._restarts}",
            position=int(self._array_index or 0),
            node_rank=int(env.get("SLURM_NODEID", 0)),
            local_id=int(env.get("SLURM_LOCALID", 0)),
            node_name=env.get("SLURMD_NODENAME") or socket.gethostname(),
            node_names=expand_hosts(env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"]),
            cpus=int(env.get("SLURM_CPUS_PER_TASK") or cpus_on_node // tasks_per_node),
        )

    def view(self) -> JobView:
        """Ask the controller what is happening to this job."""
        question = ["squeue", "--noheader", "--states=all", f"--jobs={self.task.job_id}", "-O", _FIELDS]
        try:
            view = parse_view(self._run(*question, timeout_s=15), self._restarts)
        except (commands.SlurmError, ValueError) as error:
            log.warning("SLURM does not say what is happening to this job (%s)", error)
            return JobView("unknown")
        # Only we can carry such a job on, and SLURM is about to kill us.
        if view.phase == "ending" and view.cause != "cancelled":
            return replace(view, deadline=time.time() + self._kill_wait_s)
        return view

    @functools.cached_property
    def _kill_wait_s(self) -> int:
        with contextlib.suppress(commands.SlurmError, KeyError):
            return int(site.read_config(self._run)["KillWait"].split()[0])
        return _USUAL_KILL_WAIT_S

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        def fits(some: list[str]) -> bool:
            try:
                self._run("sbatch", "--test-only", *self._sbatch_arguments(batch, some), os.fspath(script))
            except commands.SlurmError:
                return False
            return True

        if fits(nodes):
            return nodes
        chosen: list[str] = []
        for node in nodes[:_MOST_TRIALS] if len(nodes) > 1 else []:
            chosen += [node] * fits([*chosen, node])
        return chosen

    def carry_on(self, batch: Batch, script: Path, avoided: list[str], *, has_lost_node: bool) -> str:
        """Requeue this job, or else submit a held successor. Returns the id of the job that goes on.

        Raises Cancelled if the user was quicker, and SlurmError if SLURM takes no job.
        """
        # A requeued job would wait until SLURM gives that node up. 22.05 then also leaks its next GPUs.
        if has_lost_node and self.view().phase == "running":
            try:
                return self._submit_successor(batch, script, avoided)
            except commands.SlurmError as error:
                log.warning("SLURM takes no successor (%s); requeueing this job", error)
        refusal = None
        try:
            # Plain `requeue` would bring a cancelled job back. This form exits 0 whether or not it acts.
            self._insist("scontrol", "requeue", "Incomplete", self.task.job_id)
        except commands.SlurmError as error:
            refusal = error
        view = self.view()
        if view.phase == "requeued" or (view.phase == "unknown" and refusal is None):
            if avoided:
                self._keep_off(_exclusion(batch, avoided))
            return self.task.job_id
        if view.cause == "cancelled":
            raise Cancelled
        if view.phase == "unknown" and refusal is not None:
            raise refusal  # the requeue may have worked, and a successor would then double the run
        log.info("This job cannot be requeued (%s); submitting a successor", refusal or "it is ending")
        return self._submit_successor(batch, script, avoided)

    def give_way(self, successor: str) -> None:
        for command in (("scontrol", "release", successor), ("scancel", self.task.job_id)):
            try:
                self._insist(*command)
            except commands.SlurmError as error:
                log.warning("`%s` failed: %s", " ".join(command), error)

    def _submit_successor(self, batch: Batch, script: Path, avoided: list[str]) -> str:
        arguments = [*self._sbatch_arguments(batch, avoided), "--hold"]
        answer = self._run("sbatch", "--parsable", *arguments, os.fspath(script), timeout_s=None)
        job_id = commands.submission_in(answer).id
        return job_id if self._array_index is None else f"{job_id}_{self._array_index}"

    def _keep_off(self, nodes: str) -> None:
        """Exclude nodes from this job.

        SLURM allows this only while a job is pending, as ours is from the moment of its requeue.
        """
        try:
            self._run("scontrol", "update", f"JobId={self.task.job_id}", f"ExcNodeList={nodes}")
        except commands.SlurmError as error:
            log.warning("The job may get a bad node again: %s", error)

    def _sbatch_arguments(self, batch: Batch, avoided: list[str]) -> list[str]:
        return [
            *batch.sbatch_arguments,
            "--dependency=",  # it was met, and SLURM may have forgotten the jobs that it names
            *([] if self._array_index is None else [f"--array={self._array_index}"]),
            *([f"--exclude={_exclusion(batch, avoided)}"] if avoided else []),
        ]

    def _insist(self, *command: str) -> None:
        """Run a command that is safe to repeat, until the controller answers."""
        deadline = time.monotonic() + _OUTAGE_S
        while True:
            try:
                self._run(*command)
                return
            except commands.SlurmError as error:
                if not error.may_pass or time.monotonic() > deadline:
                    raise
                time.sleep(3)

    def _run(self, *command: str, timeout_s: float | None = 60) -> str:
        if shutil.which(command[0]) is None and self._relay_dir.is_dir():
            return relay.run(self._relay_dir, command, timeout_s)
        # Some process trackers send the job's SIGTERM to our commands too.
        with processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
            return commands.run(*command, timeout_s=timeout_s)


def _exclusion(batch: Batch, avoided: list[str]) -> str:
    """The nodes to exclude. SLURM replaces the list, so this repeats the user's."""
    own = batch.exclude or ""
    return ",".join([*(Path(own).read_text().split() if "/" in own else filter(None, [own])), *avoided])
