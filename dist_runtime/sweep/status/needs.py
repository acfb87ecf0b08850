"""What a run needs, by what its attempts have used. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from dist_runtime.record.status import Attempt

_CONTEXT_BYTES = 600 * 2**20  # what CUDA itself takes of a GPU for each process, beside torch's allocator


@dataclass(frozen=True)
class Needs:
    """The peaks over some attempts."""

    memory_gb: float  # per node, in the unit of `mem_gb`
    cpus: float | None  # that were busy on average, over all nodes
    gpu_memory_gb: float | None  # per GPU
    runs_per_gpu: int | None  # that would fit


def needs_of(attempts: Sequence[Attempt]) -> Needs | None:
    """None if no attempt has its usage on record."""
    usages = [attempt.usage for attempt in attempts if attempt.usage]
    if not usages:
        return None
    on_gpus = [usage for usage in usages if usage.gpu_bytes]
    return Needs(
        memory_gb=round(max(usage.memory_bytes for usage in usages) / 2**30, 2),
        cpus=max(filter(None, map(cpus_used, attempts)), default=None),
        gpu_memory_gb=round(max(usage.gpu_bytes for usage in on_gpus) / 2**30, 3) if on_gpus else None,
        runs_per_gpu=min(
            (max(1, each.gpu_size_bytes // (each.gpu_bytes + _CONTEXT_BYTES)) for each in on_gpus),
            default=None,
        ),
    )


def cpus_used(attempt: Attempt) -> float | None:
    """How many CPUs an attempt has kept busy on average."""
    end = attempt.ended or (attempt.steps and attempt.steps.last_at)
    if attempt.usage is None or not end or end <= attempt.started:
        return None
    return round(attempt.usage.cpu_s / (end - attempt.started), 2)
