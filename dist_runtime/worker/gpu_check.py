"""Whether a task's GPUs work, asked of a throwaway child because CUDA does not survive a fork.

Counting devices passes a GPU that is busy, full or broken, so the child opens a context on each. It has a
deadline, since a sick driver may never answer.
"""

import os
import select
import signal
import socket
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

import psutil
from msgspec import Struct

from dist_runtime.errors import StartupError
from dist_runtime.protocol import failure_kinds
from dist_runtime.protocol.devices import devices_in, why_no_gpu
from dist_runtime.record.plan import Layout
from dist_runtime.record.status import Failure, Kind
from dist_runtime.system import files, numa, processes
from dist_runtime.system.words import count_of

_CURE = "Install a torch that suits the node's GPUs and driver, or set hydra.launcher.device=cpu."


class Finding(Struct, frozen=True):
    """What the check has found: a problem, or else where the GPUs are."""

    problem: Failure | None = None
    near_cpus: list[list[int]] = []  # for each of the task's ranks, those nearest its GPUs


def timeout_s(rendezvous_timeout_s: int) -> float:
    """How long the driver's start may take, and then the opening of each GPU."""
    return max(20, rendezvous_timeout_s / 4)


def check(layout: Layout, local_ranks: list[int], patience_s: float) -> Finding:
    """Try the GPUs of these ranks."""
    if layout.device != "cuda":
        return Finding()
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        _be_child(layout, local_ranks, theirs)
    theirs.close()
    doing = ""  # importing torch may take any time
    with ours:
        while select.select([ours], [], [], patience_s if doing else None)[0]:
            if not (data := ours.recv(2**20)):
                ended = processes.describe_exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                return _unusable(layout, f"a process that asked torch about them {ended}. {_CURE}")
            answer: str | Finding = files.decode(data, str | Finding)  # type: ignore[arg-type]
            if isinstance(answer, str):
                doing = answer
            elif answer.problem is not None or _ends_within(pid, patience_s):
                return answer
            else:
                doing = "closing them"
                break
    os.kill(pid, signal.SIGKILL)
    return _unusable(
        layout,
        f"{doing} did not end within {patience_s:.0f} s. "
        "If the node is merely slow, raise hydra.launcher.rendezvous_timeout_s.",
    )


def _ends_within(pid: int, timeout_s: float) -> bool:
    """Wait for the child to end, since a GPU in exclusive mode takes one process at a time."""
    try:
        psutil.Process(pid).wait(timeout_s)
    except psutil.TimeoutExpired:
        return False
    return True


def _be_child(layout: Layout, local_ranks: list[int], parent: socket.socket) -> NoReturn:
    try:
        finding = _ask_torch(layout, local_ranks, lambda doing: parent.sendall(files.encode(doing)))
        parent.sendall(files.encode(finding))
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _ask_torch(layout: Layout, local_ranks: list[int], announce: Callable[[str], None]) -> Finding:
    import torch

    from dist_runtime.compat import torch_versions

    announce("the start of their driver")
    with warnings.catch_warnings(record=True) as complaints:  # torch gives the driver's reason as a warning
        warnings.simplefilter("always")
        visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not visible:
        reasons = [why_no_gpu(), *(str(each.message).partition(" (Triggered")[0] for each in complaints)]
        is_cpu_build = not (torch.version.cuda or torch.version.hip)  # it is the same on every node
        return _unusable(layout, f"{': '.join(reasons)}. {_CURE}", "setup" if is_cpu_build else "gpus")
    try:
        own = [devices_in(layout, local_rank, visible) for local_rank in local_ranks]
    except StartupError:
        return _unusable(layout, f"torch sees only {visible} of the node's {layout.gpus_per_node}. {_CURE}")
    for device in (device for devices in own for device in devices):
        announce(f"opening GPU {device}")
        try:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).item()
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            # Any other error comes from the environment, such as a wrong PYTORCH_CUDA_ALLOC_CONF.
            kind: Kind = "gpus" if failure_kinds.is_from_a_gpu(error) else "setup"
            return _unusable(layout, f"opening GPU {device} failed: {first_line}", kind)
    addresses = [filter(None, map(torch_versions.pci_address, devices)) for devices in own]
    return Finding(near_cpus=[sorted(set().union(*map(numa.cpus_near, each))) for each in addresses])


def _unusable(layout: Layout, why: str, kind: Kind = "gpus") -> Finding:
    what = f"has {count_of(layout.ranks_per_task * layout.gpus_per_rank, 'GPU')} to use, but {why}"
    return Finding(Failure(socket.gethostname(), what, kind))
