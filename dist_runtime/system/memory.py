"""Memory: files that live in it, how much more this process may use, and whether any has run out."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

# Per cgroup version: where it is mounted, its limit, its usage, and the cache that it would give up.
_V2 = ("", "memory.max", "memory.current", "inactive_file")
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def nameless_file() -> int:
    """The descriptor of an empty file in memory, which is freed once no process has it open."""
    # Not os.memfd_create, which the Pythons of conda and uv are built without.
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        return os.dup(file.fileno())


def shared_file(size: int = 0) -> int:
    """A `nameless_file` that holds `size` zeros and is written by appending."""
    os.write(fd := nameless_file(), bytes(size))
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd


def available_bytes(own: Path = Path("/proc/self/cgroup"), mounts: Path = Path("/sys/fs/cgroup")) -> int:
    """The least that the machine and our control groups have left. SLURM sets its limit on a parent group."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(own, mounts)])


def _room_in_cgroups(own: Path, mounts: Path) -> Iterator[int]:
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, cache = _V1 if controllers else _V2
        group = Path(path.lstrip("/"))
        for folder in (mounts / mount / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # absent, or "max"
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield (
                    int((folder / limit).read_text()) - int((folder / usage).read_text()) + int(stats[cache])
                )


def measure_trees(pids: Iterable[int]) -> tuple[int, float]:
    """The memory and the CPU seconds of these processes and all below them. Shared pages count once."""
    total_bytes, cpu_s = 0, 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    total_bytes += process.memory_full_info().pss
                    cpu_s += sum(process.cpu_times()[:4])
    return total_bytes, cpu_s


def oom_kills() -> int:
    """How often this machine's kernel has killed a process for memory, at a cgroup's limit too."""
    with contextlib.suppress(OSError, KeyError), open("/proc/vmstat") as counters:
        return int(dict(map(str.split, counters))["oom_kill"])
    return 0
