"""How a job is divided into tasks, ranks and GPUs, as pure functions of the settings."""

import re

from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Layout
from dist_runtime.sweep.plan.sbatch_options import gpu_entries
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.system.words import count_of

MAX_RANKS_PER_NODE = 1024

PART_OF_A_GPU = re.compile(r"(^|[,/])(shard|mps)(:|,|$)")


def plan_layout(settings: Settings) -> Layout:
    """The layout that the launcher keys ask for. Raises UsageError if they contradict each other."""
    tasks, gpus = _tasks_and_gpus(settings)
    ranks, gpus_per_rank = _ranks_on_gpus(settings, gpus) if gpus else _ranks_without_gpus(settings, tasks)
    if ranks % tasks:
        what = f"{gpus} GPUs" if ranks == gpus else f"{ranks} ranks"
        raise UsageError(
            f"{what} per node do not divide among {tasks} tasks. "
            f"Set hydra.launcher.tasks_per_node to a divisor of {ranks}."
        )
    if ranks > MAX_RANKS_PER_NODE:
        raise UsageError(
            f"{ranks} ranks per node is past the limit of {MAX_RANKS_PER_NODE}. Ask for more nodes."
        )
    return Layout(
        nodes=settings.nodes,
        tasks_per_node=tasks,
        ranks_per_task=ranks // tasks,
        gpus_per_rank=gpus_per_rank,
        device="cuda" if gpus_per_rank and settings.device != "cpu" else "cpu",
        cpus_per_task=_cpus_per_task(settings, gpus // tasks),
    )


def in_one_task(layout: Layout) -> Layout:
    """One node's share of a layout, as one task."""
    cpus = layout.cpus_per_task and layout.cpus_per_task * layout.tasks_per_node
    return replace(
        layout, nodes=1, tasks_per_node=1, ranks_per_task=layout.ranks_per_node, cpus_per_task=cpus
    )


def fit_to_machine(asked: Layout, gpus: int, *, must_use_gpus: bool) -> Layout:
    """One node's share of a layout, as one task, on the GPUs that are there."""
    layout = in_one_task(asked)
    if asked.device == "cpu" or gpus == 0:
        if must_use_gpus:
            raise UsageError(
                "hydra.launcher.device=cuda, but torch finds no GPU here. Use device=auto or cpu."
            )
        return replace(layout, device="cpu", gpus_per_rank=0)
    per_rank = min(asked.gpus_per_rank, gpus)
    return replace(layout, gpus_per_rank=per_rank, ranks_per_task=min(asked.ranks_per_node, gpus // per_rank))


def describe(layout: Layout) -> str:
    """A layout in words, as in "2 nodes x 1 task x 4 ranks = 8 ranks, 1 GPU each"."""
    shape = " x ".join(
        [
            count_of(layout.nodes, "node"),
            count_of(layout.tasks_per_node, "task"),
            count_of(layout.ranks_per_task, "rank"),
        ]
    )
    if layout.device == "cuda":
        where = f"{count_of(layout.gpus_per_rank, 'GPU')} each"
    else:
        where = "on CPUs" + (
            f" (holding {count_of(layout.gpus_per_node, 'GPU')} per node)" * bool(layout.gpus_per_rank)
        )
    cpus = f", {count_of(layout.cpus_per_task, 'CPU')} per task" if layout.cpus_per_task else ""
    return f"{shape} = {count_of(layout.world_size, 'rank')}, {where}{cpus}"


def gres_gpus(gres: str | None) -> int:
    """The GPUs per node in a `gres` such as `gpu:a100:4,nvme:1`."""
    total = 0
    for entry in gpu_entries(gres):
        if (match := re.fullmatch(r"gpu(?::(?![-\d]+$)[^:]+)?(?::(\d+))?", entry)) is None:
            raise UsageError(f"hydra.launcher.gres={gres} is no GPU request. Write gpu:N or gpu:TYPE:N.")
        total += int(match[1] or 1)
    return total


def _tasks_and_gpus(settings: Settings) -> tuple[int, int]:
    tasks, per_task = settings.tasks_per_node, settings.gpus_per_task
    from_gres = gres_gpus(settings.gres)
    if from_gres and settings.gpus_per_node not in (None, 0, from_gres):
        raise UsageError(
            f"hydra.launcher.gpus_per_node={settings.gpus_per_node} contradicts gres={settings.gres}. "
            "Set only one of them."
        )
    has_part_of_one = settings.device != "cpu" and PART_OF_A_GPU.search(settings.gres or "") is not None
    gpus = from_gres or settings.gpus_per_node or int(has_part_of_one)
    if not per_task:
        return tasks, gpus
    if not gpus:
        return tasks, tasks * per_task
    if gpus % per_task or tasks not in (1, gpus // per_task):
        raise UsageError(
            f"{gpus} GPUs per node do not divide into tasks_per_node={tasks} with gpus_per_task={per_task}. "
            "Make the GPUs per node their product, or leave one of the three out."
        )
    return gpus // per_task, gpus


def _ranks_on_gpus(settings: Settings, gpus: int) -> tuple[int, int]:
    ranks, per_rank = settings.ranks_per_node, settings.gpus_per_rank
    if ranks and per_rank and ranks * per_rank != gpus:
        raise UsageError(
            f"hydra.launcher.ranks_per_node={ranks} with gpus_per_rank={per_rank} needs {ranks * per_rank} "
            f"GPUs per node, but you ask for {gpus}. Set only one of the two."
        )
    key, divisor = ("ranks_per_node", ranks) if ranks else ("gpus_per_rank", per_rank or 1)
    if gpus % divisor:
        raise UsageError(
            f"{gpus} GPUs per node do not divide by hydra.launcher.{key}={divisor}. "
            f"Set it to a divisor of {gpus}."
        )
    return (divisor, gpus // divisor) if ranks else (gpus // divisor, divisor)


def _ranks_without_gpus(settings: Settings, tasks: int) -> tuple[int, int]:
    """The ranks per node and the GPUs per rank, where SLURM is asked for no GPUs.

    `device=cuda` then stands for GPUs that come with the node, on sites that do not schedule them.
    """
    is_cuda = settings.device == "cuda"
    for key in ("cpus_per_gpu", "mem_per_gpu", *(() if is_cuda else ("gpus_per_rank",))):
        if getattr(settings, key) is not None:
            raise UsageError(
                f"hydra.launcher.{key} is set, but no GPUs are asked for. Set gpus_per_node, or {key}=null."
            )
    return settings.ranks_per_node or tasks, (settings.gpus_per_rank or 1) if is_cuda else 0


def _cpus_per_task(settings: Settings, gpus_per_task: int) -> int | None:
    if settings.cpus_per_gpu is None:
        return settings.cpus_per_task
    cpus = settings.cpus_per_gpu * gpus_per_task
    if settings.cpus_per_task not in (None, cpus):
        raise UsageError(
            f"hydra.launcher.cpus_per_gpu={settings.cpus_per_gpu} makes {cpus} CPUs per task, which "
            f"contradicts cpus_per_task={settings.cpus_per_task}. Set only one of them."
        )
    return cpus
