"""An exception in a rank, as the failure that goes on record."""

import contextlib
import socket
import sys
import traceback
from types import TracebackType

from dist_runtime.protocol import failure_kinds, progress
from dist_runtime.record import exceptions
from dist_runtime.record.status import Failure

MAX_TRACEBACK = 30_000

_NO_CPU_BACKEND = ("No backend type associated with device type cpu", "A CPU backend must be enabled")
_ADD_CPU_BACKEND = 'NCCL takes only GPU tensors. For both kinds, call init(backend="cpu:gloo,cuda:nccl").'
_ASK_FOR_GPUS = "This run has no GPUs. Set hydra.launcher.gpus_per_node, or use the device that init() gives."


def describe_failure(error: BaseException, rank: int, *, has_gpus: bool = True) -> Failure:
    """An exception as a `Failure`, with its kind and, where we know one, its cure."""
    error = error.with_traceback(_from_the_app(error))
    remote = exceptions.describe(error)
    text = "".join(traceback.format_exception(error))
    first_line = _first_line(remote.message)
    if isinstance(error, SystemExit):
        what = f"called sys.exit({error.code!r})"
    else:
        what = f"raised {remote.name}" + (f": {first_line}" if first_line else "")
    kind = failure_kinds.of_exception(error)
    if not has_gpus and _is_from_starting_cuda(error):
        kind, what = "setup", f"{what.rstrip('.')}. {_ASK_FOR_GPUS}"
    elif kind == "gpus" and (not has_gpus or _has_used_the_memory_itself(error)):
        kind = "exception"
    elif any(words in remote.message for words in _NO_CPU_BACKEND):
        what = f"{what.rstrip('.')}. {_ADD_CPU_BACKEND}"
    return Failure(
        host=socket.gethostname(),
        what=what[: exceptions.MAX_MESSAGE],
        kind=kind,
        rank=rank,
        traceback=text if len(text) < MAX_TRACEBACK else f"...\n{text[-MAX_TRACEBACK:]}",
        exception=remote if isinstance(error, Exception) else None,
    )


def _first_line(message: str) -> str:
    """The first line, and the next if the first only leads up to it, like Hydra's "Error in call to"."""
    first, *rest = message.strip().splitlines() or [""]
    return f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first


def _is_from_starting_cuda(error: BaseException) -> bool:
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("torch.cuda", "_lazy_init")
        for each in failure_kinds.causes(error)
        for frame, _ in traceback.walk_tb(each.__traceback__)
    )


def _has_used_the_memory_itself(error: BaseException) -> bool:
    """Whether it is out of memory for its own sake, and not because another process has the GPU's."""
    text = "".join(str(each) for each in failure_kinds.causes(error) if isinstance(each, RuntimeError))
    if not failure_kinds.OUT_OF_MEMORY.search(text):
        return False
    # With any memory it has its context. A communicator is often made later, after the model.
    return progress.own.beats > 0 or _share_of_memory() > (0.5 if "NCCL" in text else 0)


def _share_of_memory() -> float:
    """The most that torch's allocator holds of any GPU."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # the failure must be reported whatever state CUDA is in
            totals = [
                cuda.get_device_properties(device).total_memory for device in range(cuda.device_count())
            ]
            return max(
                (cuda.memory_reserved(device) / total for device, total in enumerate(totals)), default=0
            )
    return 0


def _from_the_app(error: BaseException) -> TracebackType | None:
    """The traceback without the frames by which we called the app."""
    link = error.__traceback__
    while link is not None and link.tb_next is not None:
        if not str(link.tb_frame.f_globals.get("__name__")).startswith(("dist_runtime.", "runpy")):
            break
        link = link.tb_next
    return link
