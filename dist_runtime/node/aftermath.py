"""What the batch script has us do when srun has failed: the supervisors may have left the run unfinished."""

import logging
import re

from dist_runtime.node.context import JobContext
from dist_runtime.node.leader.attempt_state import AttemptState
from dist_runtime.node.leader.controller import JobController
from dist_runtime.node.leader.status_writer import StatusWriter
from dist_runtime.protocol.failure_kinds import MEMORY_CURE
from dist_runtime.record.status import Failure
from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.scheduler.logs import last_words_of
from dist_runtime.system import disk

log = logging.getLogger(__name__)

_KILLED = "137"
_BAD_USAGE = 255
_NO_SUCH_PROGRAM = re.compile(
    r"execve\(\): (?!/)[^\n]*No such file or directory"
)  # a path may be one node's fault
_OUT_OF_MEMORY = re.compile("Out Of Memory|oom[-_]kill")


def close(context: JobContext, status: str = _KILLED, said: str = "") -> int:
    """Close the job's attempt if need be, given srun's status and words. Returns the job's status.

    Batch scripts of earlier releases give neither, and call only after a kill.
    """
    try:
        controller, state = JobController(context), AttemptState(context.batch.layout.world_size)
        controller.backlog.open()
        if not controller.writers:
            return controller.exit_status
        # With no record of its attempts, a run would never use up a budget.
        disk.insist(lambda: disk.probe(context.sweep_record.path))
        failure = _explain(context, controller.writers, int(status), said)
        if failure.kind == "lost":
            state.lost.append(failure)
        else:
            state.fail(failure)
        state.has_supervisors = False
        return controller.take_over(state, is_last=True)
    except Exception:  # the batch script would take any other exit for a Python that does not start
        log.exception("The run could not be closed")
        return 1


def _explain(context: JobContext, writers: list[StatusWriter], status: int, said: str) -> Failure:
    """Why there is no supervisor. A node is blamed only if one was killed there, and not for memory."""
    task = context.job.task
    # Of several nodes, there is no telling which one was to blame.
    host = "+".join(task.node_names[:3])
    if _OUT_OF_MEMORY.search(said):
        return Failure(host, f"was killed as the job ran out of memory. {MEMORY_CURE}", "memory")
    if any(writer.is_open for writer in writers) or 128 < status < _BAD_USAGE:
        return Failure(host, "was killed", "lost")
    last_words = last_words_of(context.batch, task.job_id)
    if found := _NO_SUCH_PROGRAM.search(last_words):
        return Failure(
            host,
            f"did not start: {found[0]}. Check hydra.launcher.srun_args, whose first word without a dash is "
            "run as the program.",
            "setup",
        )
    what = f"did not start: {' '.join(said.split()) or f'exit status {status}'}"
    is_repeated = any(
        each.failure and each.failure.what.startswith("did not start") for each in writers[0].attempts[-1:]
    )
    if SlurmError(said).is_refusal and (status == _BAD_USAGE or is_repeated):
        return Failure(host, f"{what.rstrip('.')}. Check hydra.launcher.srun_args.", "setup")
    return Failure(host, what, "rendezvous", traceback=last_words)
