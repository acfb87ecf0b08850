"""This machine as a scheduler: one supervisor at a time, on the user's terminal."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path

from dist_runtime.record.plan import Batch
from dist_runtime.scheduler.environment import outside_any_job
from dist_runtime.scheduler.interface import JobView, Task
from dist_runtime.system import processes


class LocalScheduler:
    def __init__(self) -> None:
        self._queue: deque[tuple[str, list[str], dict[str, str]]] = deque()
        self._ended: dict[str, str] = {}

    def submit(self, batch: Batch, arguments: list[str], submitit_folder: str) -> list[str]:
        job_ids = [f"{os.getpid()}_{run.index}" for run in batch.runs]
        for position, job_id in enumerate(job_ids):
            env = {
                "SUBMITIT_EXECUTOR": "local",
                "SUBMITIT_FOLDER": submitit_folder,
                "SUBMITIT_LOCAL_JOB_ID": job_id,
                "SUBMITIT_LOCAL_POSITION": str(position),
            }
            self._queue.append((job_id, [sys.executable, *arguments], env))
        return job_ids

    def pause(self) -> None:
        job_id, command, env = self._queue.popleft()
        sys.stdout.flush()
        # In a session of its own, the terminal's Ctrl-C reaches the run through us alone.
        with processes.signal_mask(signal.SIG_BLOCK, processes.NOTICES):
            supervisor = subprocess.Popen(command, env=outside_any_job() | env, start_new_session=True)
        with _forwarding_notices(supervisor) as received:
            status = supervisor.wait()
        self._ended[job_id] = processes.describe_exit(status)
        for number in received - {signal.SIGUSR2}:
            signal.raise_signal(number)

    def ended(self, job_ids: list[str]) -> dict[str, str]:
        return {job_id: self._ended[job_id] for job_id in job_ids if job_id in self._ended}

    def last_words(self, job_id: str) -> str:
        return ""


@contextlib.contextmanager
def _forwarding_notices(supervisor: subprocess.Popen[bytes]) -> Iterator[set[int]]:
    received: set[int] = set()

    def forward(number: int, _frame: object) -> None:
        received.add(number)
        supervisor.send_signal(number)

    may_handle = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, forward) for number in processes.NOTICES if may_handle}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class LocalJob:
    is_attended = True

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

    def avoidable(self, nodes: list[str], batch: Batch, script: Path) -> list[str]:
        return []

    def carry_on(self, batch: Batch, script: Path, avoided: list[str]) -> str | None:
        return None
