"""Has Accelerate, and so Transformers, use a rank's own GPU where that is not the one numbered LOCAL_RANK.

So it is with several GPUs per rank, and in a task that sees only its own.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from dist_runtime.compat import guards, internals
from dist_runtime.protocol import devices
from dist_runtime.record.plan import Layout


def adapt_on_import(layout: Layout, local_rank: int) -> None:
    """Select the rank's GPU as Accelerate starts, for an app that does not call `init()`."""

    def construct(original: Callable[..., None], state: Any, args: Any, kwargs: Any) -> None:
        if not state._shared_state:
            import torch

            own = devices.devices_in(layout, local_rank, devices.count_visible())
            torch.cuda.set_device(own[0])
            use_devices(own, local_rank, layout.ranks_per_node)
        original(*args, **kwargs)

    if layout.device == "cuda":
        guards.wrap_on_import(internals.STATE_INIT, construct)


def use_devices(own: Sequence[int], local_rank: int, ranks_per_node: int) -> None:
    """Tell Accelerate which GPUs are this rank's, unless it would choose the same."""
    if ranks_per_node == 1 or list(own) == [local_rank]:
        return
    os.environ.setdefault("ACCELERATE_TORCH_DEVICE", f"cuda:{own[0]}")
    os.environ.setdefault("ACCELERATE_BYPASS_DEVICE_MAP", "true")  # or DDP gets device_ids=[LOCAL_RANK]
    _wait_on_own_device()


@functools.cache
def _wait_on_own_device() -> None:
    def wait(original: Callable[[], None], state: Any, *_: object) -> None:
        import torch.distributed as dist

        if state.device.type == "cuda" and dist.is_initialized():
            dist.barrier(device_ids=[state.device.index])
        else:
            original()

    guards.wrap_on_import(internals.WAIT_FOR_EVERYONE, wait)
