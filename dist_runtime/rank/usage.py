"""What this rank has used so far, told to its supervisor through their shared memory."""

import contextlib
import resource
import sys

from dist_runtime.protocol import progress
from dist_runtime.record.status import Usage


def note() -> None:
    """Note the peaks that only this process can see. It does not wait for a GPU."""
    own, children = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu_s = sum(each.ru_utime + each.ru_stime for each in (own, children))
    progress.own.note_usage(Usage(own.ru_maxrss * 1024, cpu_s, *_on_fullest_gpu()))


def _on_fullest_gpu() -> tuple[int, int]:
    """The most that torch's allocator has held of a GPU, and that GPU's size."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        with contextlib.suppress(RuntimeError, ValueError):  # whatever state CUDA is in
            peak, device = max((cuda.max_memory_reserved(each), each) for each in range(cuda.device_count()))
            return peak, cuda.get_device_properties(device).total_memory
    return 0, 0
