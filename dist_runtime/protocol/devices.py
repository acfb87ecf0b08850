"""Which GPUs are a rank's own. torch is imported only by the functions that ask it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dist_runtime.errors import StartupError
from dist_runtime.record.plan import Layout, Slots

if TYPE_CHECKING:
    import torch


def choose_devices(
    local_rank: int, *, ranks_per_node: int, ranks_per_task: int, gpus_per_rank: int, visible: int
) -> tuple[int, ...]:
    """The rank's device numbers among the `visible` ones.

    A rank normally sees all of its node's GPUs. Where they were bound to its task or to itself, it sees
    exactly that share, numbered from 0.
    """
    if visible >= ranks_per_node * gpus_per_rank:
        place = local_rank
    elif visible in (ranks_per_task * gpus_per_rank, gpus_per_rank):
        place = local_rank % (visible // gpus_per_rank)
    else:
        raise StartupError(
            f"{ranks_per_node} ranks on this node need {gpus_per_rank} GPU each, but torch sees {visible}. "
            "Start fewer ranks or ask for more GPUs, and check CUDA_VISIBLE_DEVICES."
        )
    return tuple(range(place * gpus_per_rank, (place + 1) * gpus_per_rank))


def devices_in(layout: Layout, local_rank: int, visible: int) -> tuple[int, ...]:
    """`choose_devices` for a rank that our launchers have started."""
    return choose_devices(
        local_rank,
        ranks_per_node=layout.ranks_per_node,
        ranks_per_task=layout.ranks_per_task,
        gpus_per_rank=layout.gpus_per_rank,
        visible=visible,
    )


def count_visible() -> int:
    """Start CUDA and count the GPUs. With none, torch raises and gives its reason."""
    import torch

    torch.cuda.init()
    return torch.cuda.device_count()


def usable_devices(own: Sequence["torch.device"], ranks_per_node: int) -> Sequence["torch.device"]:
    """Where a rank may keep tensors. One that has its node to itself may use any GPU that it sees."""
    import torch

    if own[0].type != "cuda" or ranks_per_node > 1:
        return own
    return [torch.device("cuda", number) for number in range(torch.cuda.device_count())]


def narrowed(env: Mapping[str, str], layout: Layout, local_rank: int, *, is_rocm: bool) -> dict[str, str]:
    """The variables by which a rank sees its own GPUs and no others.

    On ROCm, ROCR_VISIBLE_DEVICES filters first. HIP_VISIBLE_DEVICES then counts within what is left, and
    torch prefers it to CUDA_VISIBLE_DEVICES.
    """
    listed, count = env.get("CUDA_VISIBLE_DEVICES"), layout.gpus_per_node
    if is_rocm and env.get("HIP_VISIBLE_DEVICES"):
        listed = env["HIP_VISIBLE_DEVICES"]
    elif is_rocm and env.get("ROCR_VISIBLE_DEVICES"):
        listed, count = None, len(env["ROCR_VISIBLE_DEVICES"].split(","))
    visible = listed.split(",") if listed else [str(number) for number in range(count)]
    own = ",".join(visible[number] for number in devices_in(layout, local_rank, len(visible)))
    return dict.fromkeys(["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if is_rocm else [])], own)


def of_slot(env: Mapping[str, str], layout: Layout, slots: Slots, slot: int) -> dict[str, str]:
    """The variables by which the runs in a slot see their own GPUs and no others."""
    if not layout.gpus_per_node:
        return {}
    # To the job, each share of its GPUs is what a rank's are to a run.
    shares = Layout(1, 1, slots.shares, layout.gpus_per_node, layout.device, None)
    is_rocm = os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")
    return narrowed(env, shares, slots.share_of(slot), is_rocm=is_rocm)


def why_no_gpu() -> str:
    """Why torch finds no GPU, in words."""
    import torch

    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is built for CPUs only"
    return f"torch {torch.__version__} finds no usable GPU (check the driver and CUDA_VISIBLE_DEVICES)"
