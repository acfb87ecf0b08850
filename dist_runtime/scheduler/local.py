"""This machine as a scheduler: one supervisor at a time."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import psutil

from dist_runtime.protocol.node_messages import SUPERVISOR_MODULE
from dist_runtime.record.plan import Batch, Submission
from dist_runtime.scheduler.environment import outside_any_job
from dist_runtime.scheduler.interface import JobView, Peer, Queued, Scheduler, Task
from dist_runtime.scheduler.logs import log_folder_of
from dist_runtime.system import processes

log = logging.getLogger(__name__)

_SHOW_EVERY_S = 0.5


class LocalScheduler(Scheduler):
    """Runs the submitted jobs one after another, while the launcher waits."""

    def __init__(self) -> None:
        self._queue: deque[tuple[str, list[str], dict[str, str], Path | None]] = deque()
        self._ended: dict[str, Queued] = {}

    def submit(self, batch: Batch, command: list[str], submitit_folder: str) -> Submission:
        """Queue a batch's jobs. They get the terminal, unless the batch names a folder for their logs."""
        submission, logs = Submission(f"{os.getpid()}-{batch.number}"), log_folder_of(batch)
        for position in range(batch.jobs):
            job_id = batch.job_id(submission, position)
            env = {
                "SUBMITIT_EXECUTOR": "local",
                "SUBMITIT_FOLDER": submitit_folder,
                "SUBMITIT_LOCAL_JOB_ID": job_id,
                "SUBMITIT_LOCAL_POSITION": str(position),
            }
            self._queue.append((job_id, command, env, logs.batch_log(job_id) if logs else None))
        return submission

    def pause(self, meanwhile: Callable[[], object] = bool) -> None:
        if not self._queue:  # another process runs them
            time.sleep(0.5)
            return
        job_id, command, env, log_file = self._queue.popleft()
        supervisor = _start(command, outside_any_job() | env, log_file)
        with _forwarding_notices(supervisor) as received:
            if log_file is not None:
                _show_until_done(supervisor, received, meanwhile)
            status = supervisor.wait()
        self._ended[job_id] = Queued(processes.describe_exit(status), is_over=True)
        for number in received - {signal.SIGUSR2}:
            signal.raise_signal(number)

    def is_due(self) -> bool:
        return True

    def look(self, jobs: Mapping[str, tuple[Batch, Submission]]) -> dict[str, Queued] | None:
        if any(batch.author.host != socket.gethostname() for batch, _ in jobs.values()):
            return None
        authors = {batch.author for batch, _ in jobs.values()}
        living = {author for author in authors if processes.lives_since(author.pid, author.at)}
        # A supervisor outlives its launcher by the time that it takes to save.
        orphans = _supervised_jobs() if living != authors else set()
        alive = (job_id for job_id, (batch, _) in jobs.items() if batch.author in living or job_id in orphans)
        return dict.fromkeys(alive, Queued("PENDING")) | self._ended

    def find(self, script: Path, uid: int) -> Submission | None:
        return None

    def cancel(self, jobs: Mapping[str, Submission]) -> None:
        """Do nothing: the supervisor finds the mark in the run's record."""

    def release(self, job_id: str, submission: Submission) -> None:
        """Do nothing: no local job is ever held."""


def _start(command: list[str], env: dict[str, str], log_file: Path | None) -> subprocess.Popen[bytes]:
    sys.stdout.flush()
    if log_file is not None:
        log_file.parent.mkdir(parents=True, exist_ok=True)
    with (
        log_file.open("ab") if log_file else contextlib.nullcontext() as output,
        processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES),
    ):
        # In a session of its own, the terminal's Ctrl-C reaches the run through us alone.
        return subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)


def _show_until_done(
    supervisor: subprocess.Popen[bytes], received: set[int], show: Callable[[], object]
) -> None:
    has_told = False
    while supervisor.poll() is None:
        if signal.SIGINT in received and not has_told:
            log.warning("Asking the runs to save and stop; Ctrl-C again ends them now")
            has_told = True
        show()
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.wait(_SHOW_EVERY_S)


def _supervised_jobs() -> set[str | None]:
    named = (
        each for each in psutil.process_iter(["cmdline"]) if SUPERVISOR_MODULE in str(each.info["cmdline"])
    )
    return {(each.as_dict(["environ"])["environ"] or {}).get("SUBMITIT_LOCAL_JOB_ID") for each in named}


@contextlib.contextmanager
def _forwarding_notices(supervisor: subprocess.Popen[bytes]) -> Iterator[set[int]]:
    received: set[int] = set()

    def forward(number: int, _frame: object) -> None:
        received.add(number)
        supervisor.send_signal(number)

    with processes.handling(processes.NOTICES, forward):
        yield received


class LocalJob:
    """A job of `dist_local`. It is never requeued, and starts its next attempt by itself."""

    is_foreground = True

    def __init__(self, env: Mapping[str, str]) -> None:
        job_id = env["SUBMITIT_LOCAL_JOB_ID"]
        self.task = Task(
            job_id=job_id,
            life=job_id,
            position=int(env["SUBMITIT_LOCAL_POSITION"]),
            node_rank=0,
            local_id=0,
            node_name=socket.gethostname(),
            node_names=[socket.gethostname()],
            cpus=len(os.sched_getaffinity(0)),
        )
        processes.signal_on_parent_death(signal.SIGTERM)

    def view(self) -> JobView:
        return JobView("running")

    def peers(self) -> dict[str, Peer]:
        return {}

    def cancel_pending(self, job_ids: list[str]) -> None:
        """Do nothing: a local queue has one job."""

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        return []

    def keep_others_off(self, nodes: list[str], batches: Mapping[Path, Batch]) -> None:
        """Do nothing: there is no other node."""

    def carry_on(
        self, batch: Batch, script: Path, avoided: list[str], *, prefers_successor: bool
    ) -> str | None:
        return None

    def withdraw(self, successor: str) -> None:
        """Do nothing: this job never has a successor."""

    def give_way(self, successor: str) -> None:
        """Do nothing: a local job never has a successor."""
