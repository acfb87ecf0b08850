"""Dividing CPUs among runs, and binding ranks to those that are nearest their GPUs."""

import contextlib
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from dist_runtime.system.hostlist import expand_numbers


def cpus_near(pci_address: str, devices: Path = Path("/sys/bus/pci/devices")) -> frozenset[int]:
    """The CPUs of a PCI device's NUMA domain. Empty if the machine does not tell."""
    with contextlib.suppress(OSError, ValueError):
        return frozenset(
            map(int, expand_numbers((devices / pci_address / "local_cpulist").read_text().strip()))
        )
    return frozenset()


def bindings(allowed: frozenset[int], near: Sequence[frozenset[int]]) -> list[frozenset[int]]:
    """The CPUs for each rank of a task, given those that the task may use and those near each rank's GPUs.

    Ranks with the same domain share it. A job that has part of a node may have few CPUs there, or none. If
    any rank would be left with less than half of an even share, all keep all of the task's.
    """
    chosen = [allowed & cpus for cpus in near]
    for cpus, ranks in Counter(chosen).items():
        if 2 * len(cpus) / ranks < len(allowed) / len(chosen):
            return [allowed] * len(chosen)
    return chosen


def divide(
    cpus: Collection[int], parts: int, system: Path = Path("/sys/devices/system/cpu")
) -> list[list[int]]:
    """CPUs in parts of nearly one size, which keep cores and sockets together."""

    def place(cpu: int) -> tuple[int, ...]:
        with contextlib.suppress(OSError, ValueError):
            topology = system / f"cpu{cpu}" / "topology"
            return (*(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), cpu)
        return 0, 0, cpu

    ordered = sorted(cpus, key=place)
    return [ordered[len(cpus) * part // parts : len(cpus) * (part + 1) // parts] for part in range(parts)]
