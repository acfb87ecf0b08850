"""Runs that go out of memory beside others, and so get one more try with more room. It does no I/O."""

import re
from typing import Literal

from msgspec.structs import replace

from dist_runtime.protocol.failure_kinds import OUT_OF_MEMORY
from dist_runtime.record.status import Attempt, Failure

Shared = Literal["gpu", "job"]

_GPU_IS_TAKEN = re.compile(f"{OUT_OF_MEMORY.pattern}|_ALLOC_FAILED|busy or unavailable")

CURES: dict[Shared, str] = {
    "gpu": "lower hydra.launcher.runs_per_gpu",
    "job": "raise hydra.launcher.mem_gb, or lower runs_at_once",
}


def ran_short_of(attempt: Attempt) -> Shared | None:
    """What the attempt's slot shared with others, if it has failed for lack of that memory."""
    failure = attempt.failure
    if failure is None or failure.kind == "gpus":
        return None
    if failure.kind == "memory":
        return "job" if attempt.slots.count > 1 else None
    return "gpu" if attempt.slots.per_gpu > 1 and _GPU_IS_TAKEN.search(failure.report) else None


def needs_to_itself(attempts: list[Attempt]) -> Shared | None:
    """What a run must not share after these attempts."""
    shortages = set(map(ran_short_of, attempts))
    return "job" if "job" in shortages else "gpu" if "gpu" in shortages else None


def excuse_the_node(failure: Failure | None, attempts: list[Attempt]) -> Failure | None:
    """The last attempt's failure. A GPU that is full or busy is not bad while our own runs share it."""
    has_neighbours = attempts[-1].slots.per_gpu > 1 and needs_to_itself(attempts[:-1]) is None
    if failure and failure.kind == "gpus" and has_neighbours and _GPU_IS_TAKEN.search(failure.report):
        return replace(failure, kind="exception")
    return failure
