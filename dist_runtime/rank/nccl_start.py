"""Starting NCCL within a time limit, which it does not have by itself."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

import torch
import torch.distributed as dist

from dist_runtime.errors import RendezvousError
from dist_runtime.system import processes


def start_within(timeout_s: float, device: torch.device, make_group: Callable[[], None]) -> None:
    """Make the group and run a first collective, which is when NCCL connects the ranks.

    That happens in a thread, since nothing interrupts NCCL. If it never returns, it ends with the process.
    """
    started: Future[None] = Future()

    def start() -> None:
        try:
            torch.cuda.set_device(device)
            make_group()
            dist.all_reduce(torch.empty(1, device=device))
            torch.cuda.synchronize(device)
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)

    processes.start_thread(start, "dist-runtime-nccl-start")  # NCCL's own threads inherit its signal mask
    if not wait([started], min(timeout_s, threading.TIMEOUT_MAX)).done:
        raise RendezvousError(
            f"NCCL did not start within {timeout_s:.0f} s, though all ranks had called init(). It may have "
            "chosen a wrong network interface: look with NCCL_DEBUG=INFO, and set NCCL_SOCKET_IFNAME or "
            "hydra.launcher.network_interface."
        )
    started.result()
