"""What the batch script has us do when srun has failed: the supervisors may have left the run unfinished."""

import logging
import re
from pathlib import Path

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.protocol.failure_kinds import MEMORY_CURE
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.logs import LogFolder

log = logging.getLogger(__name__)

_KILLED = "137"
_OUT_OF_MEMORY = re.compile("Out Of Memory|oom[-_]kill")


def close(context: JobContext, status: str = _KILLED, said: str = "") -> int:
    """Close the job's attempt if need be, given srun's status and words. Returns the job's status.

    Batch scripts of earlier releases give neither, and call only after a kill.
    """
    try:
        controller, state = JobController(context), AttemptState(context.batch.layout.world_size)
        has_started = any(writer.is_open for writer in controller.writers)
        failure = explain(context, int(status), said, has_started=has_started)
        if failure.kind == "lost":
            state.lost.append(failure)
        else:
            state.fail(failure)
        state.has_supervisors = False
        return controller.take_over(state, is_last=True)
    except Exception:  # the batch script would take any other exit for a Python that does not start
        log.exception("The run could not be closed")
        return 1


def explain(context: JobContext, status: int, said: str, *, has_started: bool) -> Failure:
    """Why there is no supervisor. A node is blamed only if one was killed there, and not for memory."""
    task, logs = context.job.task, context.batch.logs
    # Of several nodes, there is no telling which one was to blame.
    host = "+".join(task.node_names[:3])
    if _OUT_OF_MEMORY.search(said):
        return Failure(host, f"was killed as the job ran out of memory. {MEMORY_CURE}", "memory")
    if has_started or 128 < status < 255:
        return Failure(host, "was killed", "lost")
    words = " ".join(said.split()) or f"exit status {status}"
    if SlurmError(said).is_refusal:
        return Failure(host, f"was not started: {words} Check hydra.launcher.srun_args.", "setup")
    last_words = LogFolder(Path(logs[0]), logs[1]).last_words(task.job_id) if logs else ""
    return Failure(host, f"did not start: {words}", "rendezvous", traceback=last_words)
