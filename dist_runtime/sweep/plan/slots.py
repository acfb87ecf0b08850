"""How many runs a job does side by side, and what it asks for to do so, as pure functions."""

import dataclasses
import re
from collections.abc import Mapping

from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Layout, Slots
from dist_runtime.sweep.plan.layout import MAX_RANKS_PER_NODE, PART_OF_A_GPU, in_one_task
from dist_runtime.sweep.plan.sbatch_options import gpu_entries
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.sweep.plan.validation import master_ports
from dist_runtime.system.words import count_of

MAX_SLOTS = 256

_COUNTED = re.compile(r"(.*:)(\d+)([KMGTkmgt]?)")


def shares_jobs(keys: Mapping[str, object]) -> bool:
    """Whether these launcher keys put several runs into one job."""
    return is_packed(keys) or keys.get("runs_per_job") != 1


def is_packed(keys: Mapping[str, object]) -> bool:
    """Whether these launcher keys ask for runs side by side."""
    return str(keys.get("runs_at_once") or 1) != "1"


def on_a_cluster(settings: Settings, layout: Layout) -> tuple[Layout, Slots]:
    """Each run's layout and the job's slots. Raises UsageError if the keys do not go together."""
    if settings.runs_at_once == "auto":
        raise UsageError(
            "hydra.launcher.runs_at_once=auto works only with dist_local, since a job asks for its resources "
            "ahead. Give the number of runs that fit a node."
        )
    _check_sharing(settings, layout)
    slots = _checked(settings, layout, Slots(settings.runs_at_once, settings.runs_per_gpu))
    return (in_one_task(layout) if slots.count > 1 else layout), slots


def on_this_machine(
    settings: Settings, asked: Layout, fitted: Layout, *, gpus: int, cpus: int, runs: int
) -> Slots:
    """The slots for so many runs, where `fitted` is what has become of the layout that was asked for."""
    _check_sharing(settings, asked)
    per_gpu = settings.runs_per_gpu if fitted.gpus_per_node else 1
    if fitted.gpus_per_node:
        room = gpus // fitted.gpus_per_node * per_gpu
    else:
        room = max(1, cpus // max(fitted.cpus_per_task or 1, fitted.ranks_per_task))
    if settings.runs_at_once == "auto":
        needed = room if fitted.gpus_per_node else runs  # fewer runs than cores get more threads each
        return _checked(settings, fitted, Slots(min(room, needed, MAX_SLOTS // per_gpu * per_gpu), per_gpu))
    if fitted.gpus_per_node and settings.runs_at_once > room:
        raise UsageError(
            f"hydra.launcher.runs_at_once={settings.runs_at_once} does not fit this machine, where torch "
            f"finds {count_of(gpus, 'GPU')}. Set it to {room} or to auto, or raise runs_per_gpu."
        )
    _checked(settings, asked, Slots(settings.runs_at_once, settings.runs_per_gpu))
    return Slots(settings.runs_at_once, per_gpu)


def jobs_for(n_jobs: int, slots: Slots, runs: int) -> int:
    """How many jobs a search of so many trials needs, to have `n_jobs` at once."""
    if n_jobs % slots.count:
        raise UsageError(
            f"hydra.sweeper.n_jobs={n_jobs} counts trials at once, and each job has "
            f"hydra.launcher.runs_at_once={slots.count}. Set n_jobs to a multiple of {slots.count}."
        )
    return min(n_jobs // slots.count, -(-runs // slots.count))


def for_a_search_here(
    settings: Settings, asked: Layout, fitted: Layout, *, gpus: int, cpus: int, n_jobs: int
) -> Slots:
    """`on_this_machine` for a search: `n_jobs` slots, as far as the GPUs and any `runs_at_once` allow."""
    if settings.runs_at_once == 1:
        per_gpu, shares = (
            settings.runs_per_gpu,
            gpus // fitted.gpus_per_node if fitted.gpus_per_node else n_jobs,
        )
        most = min(shares, n_jobs, MAX_SLOTS // per_gpu) * per_gpu
        settings, asked = dataclasses.replace(settings, runs_at_once=most), in_one_task(asked)
    room = on_this_machine(settings, asked, fitted, gpus=gpus, cpus=cpus, runs=n_jobs)
    if n_jobs >= room.count:
        return room
    return Slots(n_jobs, -(-n_jobs // room.shares))  # the fewest on a GPU that leave no trial waiting


def of_whole_job(settings: Settings, layout: Layout, slots: Slots) -> tuple[Settings, Layout]:
    """The settings and the layout of one run that is as large as all the slots together."""
    if slots.count == 1:
        return settings, layout
    times = slots.count
    scaled = dataclasses.replace(
        settings,
        mem_gb=settings.mem_gb and settings.mem_gb * times,
        mem=_times(settings.mem, times),
        mem_per_gpu=_times(settings.mem_per_gpu, slots.per_gpu),
        gres=settings.gres and ",".join(_gres_times(each, slots) for each in settings.gres.split(",")),
    )
    cpus = layout.cpus_per_task and layout.cpus_per_task * times
    return scaled, replace(layout, ranks_per_task=layout.ranks_per_task * times, cpus_per_task=cpus)


def describe(layout: Layout, slots: Slots) -> str:
    """The slots in words, as in "8 runs at once on 4 GPUs, 2 on each"."""
    text = f"{count_of(slots.count, 'run')} at once"
    if gpus := slots.gpus(layout):
        text += f" on {count_of(gpus, 'GPU')}" + (
            f", {'up to ' * bool(slots.count % slots.per_gpu)}{slots.per_gpu} on each"
            if slots.per_gpu > 1
            else ""
        )
    if layout.cpus_per_task:
        text += f", with {count_of(layout.cpus_per_task * slots.count, 'CPU')}"
    return text


def _check_sharing(settings: Settings, layout: Layout) -> None:
    per_gpu, is_side_by_side = settings.runs_per_gpu, settings.runs_at_once != 1
    if is_side_by_side and layout.nodes > 1:
        raise UsageError(
            f"Runs of {layout.nodes} nodes cannot go side by side. Set hydra.launcher.nodes=1 or "
            "runs_at_once=1. array_parallelism says how many jobs go at once."
        )
    if is_side_by_side and PART_OF_A_GPU.search(settings.gres or ""):
        raise UsageError(
            f"hydra.launcher.gres={settings.gres} is a part of a GPU, which cannot be divided among runs. "
            "Ask for a whole one with gpus_per_node=1, and share it with runs_per_gpu."
        )
    if per_gpu > 1 and layout.gpus_per_node != 1:
        has = count_of(layout.gpus_per_node, "GPU") if layout.gpus_per_node else "no GPU"
        raise UsageError(
            f"hydra.launcher.runs_per_gpu={per_gpu} is for runs of one GPU, and these have {has}. "
            "Set gpus_per_node=1, or runs_per_gpu=1."
        )


def _checked(settings: Settings, layout: Layout, slots: Slots) -> Slots:
    if slots.count % slots.per_gpu or not slots.count:
        raise UsageError(
            f"hydra.launcher.runs_at_once={settings.runs_at_once} does not divide by "
            f"runs_per_gpu={slots.per_gpu}. Set it to a multiple of {slots.per_gpu}."
        )
    most = min(MAX_SLOTS, MAX_RANKS_PER_NODE // layout.ranks_per_node)
    if slots.count > most:
        raise UsageError(
            f"hydra.launcher.runs_at_once={settings.runs_at_once} is past the limit of {MAX_SLOTS} runs and "
            f"{MAX_RANKS_PER_NODE} ranks per node. Set it to {most} or less."
        )
    if (ports := master_ports(settings)) and ports[1] - ports[0] + 1 < slots.count:
        raise UsageError(
            f"hydra.launcher.master_port={settings.master_port} has too few ports for {slots.count} runs at "
            "once. Give a wider range (low-high), or null for any free port."
        )
    return slots


def _times(amount: str | None, times: int) -> str | None:
    return amount and re.sub(r"\d+", lambda number: str(int(number[0]) * times), amount, count=1)


def _gres_times(entry: str, slots: Slots) -> str:
    is_gpu = bool(gpu_entries(entry))
    if entry.strip().startswith("gpumem"):  # sites that have it mean it per GPU
        return _times(entry, slots.per_gpu) or entry
    times = slots.shares if is_gpu else slots.count
    if counted := _COUNTED.fullmatch(entry):
        return f"{counted[1]}{int(counted[2]) * times}{counted[3]}"
    return f"{entry}:{times}" if is_gpu else entry
