"""Which GPUs are a rank's own."""

from dist_runtime.errors import StartupError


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


def why_no_gpu() -> str:
    import torch

    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} is built for CPUs only"
    return f"torch {torch.__version__} finds no usable GPU (check the driver and CUDA_VISIBLE_DEVICES)"
