"""`init()`, `@distributed` and the `Runtime` that they describe."""

import atexit
import functools
import hashlib
import multiprocessing
import os
import socket
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import ParamSpec, TypeVar, overload

import torch
import torch.distributed as dist

from dist_runtime.compat import accelerate, torch_patches
from dist_runtime.errors import Interrupted, StartupError
from dist_runtime.protocol import placement
from dist_runtime.protocol.devices import choose_devices, count_visible, devices_in, why_no_gpu
from dist_runtime.protocol.placement import Placement
from dist_runtime.rank import hydra_run, link, nccl_start, rendezvous, stopping, stores

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Runtime:
    """This process's place in the run."""

    rank: int
    local_rank: int
    node_rank: int
    world_size: int
    local_world_size: int
    num_nodes: int
    devices: tuple[torch.device, ...]
    attempt: int
    run_id: str
    output_dir: Path

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return self.devices[0]


@dataclass(frozen=True)
class _Joined:
    runtime: Runtime
    run: object  # Hydra's config object of that run, or None outside one
    owns_group: bool
    pid: int


_joined: _Joined | None = None


def init(*, backend: str | None = None, timeout_s: float = 3600) -> Runtime:
    """Join the run's process group and select this rank's device.

    A second call in the same run returns the same `Runtime`.

    Args:
        backend: By default NCCL on GPUs and gloo on CPUs. "cpu:gloo,cuda:nccl" takes tensors of both kinds.
        timeout_s: How long joining, and then each collective, may wait for the other ranks.
    """
    global _joined
    run = hydra_run.identity()
    if _joined is not None and _joined.pid == os.getpid() and dist.is_initialized():
        if _joined.run is run:
            return _joined.runtime
        if _joined.run is not None and run is not None:
            _leave()
    if not timeout_s > 0:
        raise ValueError(f"timeout_s must be a positive number of seconds, not {timeout_s!r}.")
    hydra_run.check_launcher_is_used()

    torch_patches.destroy_gloo_without_the_gil()
    place = placement.detect(os.environ)
    devices = _devices(place, backend)
    is_spawned = multiprocessing.parent_process() is not None and _has_another_place(place)
    if devices[0].type == "cuda" and is_spawned:  # the app has chosen its GPU
        devices = (torch.device("cuda", torch.cuda.current_device()),)
    elif devices[0].type == "cuda":
        torch.cuda.set_device(devices[0])
        numbers = [device.index for device in devices]
        accelerate.use_devices(numbers, place.local_rank, place.local_world_size)
    owns_group = not dist.is_initialized()
    if owns_group:
        output_dir = _join(place, devices, backend, timedelta(seconds=timeout_s))
    else:
        place, output_dir = _adopt(place)
    if link.current() is None and place.rank != 0:
        hydra_run.log_to_own_file(output_dir, place.rank)
    runtime = Runtime(
        **asdict(place),
        devices=devices,
        attempt=_attempt(),
        run_id=_run_id(output_dir),
        output_dir=output_dir,
    )
    _joined = _Joined(runtime, run, owns_group, os.getpid())
    return runtime


@overload
def distributed(function: Callable[P, R], /) -> Callable[P, R]: ...
@overload
def distributed(
    *, backend: str | None = None, timeout_s: float = 3600
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def distributed(
    function: Callable[P, R] | None = None, /, *, backend: str | None = None, timeout_s: float = 3600
) -> Callable[P, R] | Callable[[Callable[P, R]], Callable[P, R]]:
    """Call `init()` before the function and leave the group after it. Put it under `@hydra.main`."""

    def decorate(task: Callable[P, R]) -> Callable[P, R]:
        if getattr(getattr(task, "__code__", None), "co_name", None) == "decorated_main":
            raise TypeError("@dist_runtime.distributed is above @hydra.main. Put it below, next to the def.")

        @functools.wraps(task)
        def joined(*args: P.args, **kwargs: P.kwargs) -> R:
            init(backend=backend, timeout_s=timeout_s)
            try:
                result = task(*args, **kwargs)
            except BaseException:
                # Leaving can wait for peers, and a supervisor must hear of the failure first.
                if link.current() is None:
                    _leave()
                raise
            _leave()
            if stopping.was_answered():
                raise Interrupted
            return result

        return joined

    return decorate if function is None else decorate(function)


@atexit.register
def _leave() -> None:
    global _joined
    joined, _joined = _joined, None
    stopping.end_run()
    if joined is not None and joined.owns_group and joined.pid == os.getpid() and dist.is_initialized():
        dist.destroy_process_group()


def _join(
    place: Placement, devices: tuple[torch.device, ...], backend: str | None, timeout: timedelta
) -> Path:
    store, output_dir = rendezvous.meet(place, hydra_run.output_dir(), hydra_run.original_cwd(), timeout)
    has_gpu = devices[0].type == "cuda"
    backend = backend or ("nccl" if has_gpu else "gloo")
    if not has_gpu and "cpu:gloo" in backend.split(","):
        backend = "gloo"  # so that the app also runs where torch has no NCCL
    make_group = functools.partial(
        dist.init_process_group,
        backend,
        store=dist.PrefixStore("group", store),
        rank=place.rank,
        world_size=place.world_size,
        timeout=timeout,
    )
    if has_gpu and "nccl" in backend:
        # A group that is bound to one device refuses tensors on the rank's others.
        bound = functools.partial(make_group, device_id=devices[0] if len(devices) == 1 else None)
        nccl_start.start_within(timeout.total_seconds(), devices[0], bound)
    else:
        make_group()
        # A rank that left gloo at once would cut off those that are still connecting to it.
        stores.barrier(store, "connected", place.rank, place.world_size)
    return output_dir


def _has_another_place(place: Placement) -> bool:
    """Whether this process is in a group that its environment does not describe."""
    return dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (
        place.rank,
        place.world_size,
    )


def _adopt(place: Placement) -> tuple[Placement, Path]:
    """Describe a group that the app or a framework made."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if _has_another_place(place):
        place = Placement(rank=rank, local_rank=rank, world_size=world_size, local_world_size=world_size)
    if link.current() is not None:
        return place, hydra_run.output_dir()
    store, _, _ = stores.of_this_run("output_dir")
    if rank == 0:
        stores.append(store, "folder", str(hydra_run.output_dir()))
    store.wait(["folder"])
    return place, Path(stores.read_all(store, "folder", str)[0])


def _devices(place: Placement, backend: str | None) -> tuple[torch.device, ...]:
    if supervisor := link.current():
        layout = supervisor.assignment.layout
        if layout.device == "cpu":
            return (torch.device("cpu"),)
        numbers = devices_in(layout, place.local_rank, count_visible())
    elif torch.cuda.is_available():
        is_task = placement.in_parallel_step(os.environ) and "TORCHELASTIC_RUN_ID" not in os.environ
        bound = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
        numbers = choose_devices(
            place.local_rank,
            ranks_per_node=place.local_world_size,
            ranks_per_task=1,
            gpus_per_rank=int(bound) if is_task and bound.isdecimal() else 1,
            visible=torch.cuda.device_count(),
        )
    else:
        _refuse_idle_gpus(backend)
        return (torch.device("cpu"),)
    return tuple(torch.device("cuda", number) for number in numbers)


def _refuse_idle_gpus(backend: str | None) -> None:
    if backend != "gloo" and (os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")):
        raise StartupError(
            f"SLURM gave this job GPUs on {socket.gethostname()}, but {why_no_gpu()}. "
            'To run on CPUs all the same, call init(backend="gloo").'
        )


def _attempt() -> int:
    if supervisor := link.current():
        return supervisor.assignment.attempt
    return stores.restarts_under_torchrun() + int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _run_id(output_dir: Path) -> str:
    if supervisor := link.current():
        return supervisor.assignment.sweep.run_id(supervisor.assignment.run)
    return hashlib.sha256(os.fsencode(output_dir)).hexdigest()[:16]
