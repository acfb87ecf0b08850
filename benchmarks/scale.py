"""How the control traffic grows, from 16 simulated nodes to 1,024."""

import logging
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.simulation import RANKS_PER_NODE, Cost, Simulation

_SIZES = (16, 64, 256, 1024)
_IDLE_S = 5


def table() -> Iterator[str]:
    yield "| | " + " | ".join(f"{nodes:,} nodes, {nodes * RANKS_PER_NODE:,} ranks" for nodes in _SIZES) + " |"
    yield "| --- " * (len(_SIZES) + 1) + "|"
    # Each in a fresh process, and in a network of its own that has nothing but loopback.
    alone = [
        "unshare",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
        sys.executable,
        "-m",
        __name__,
    ]
    env = os.environ | {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # there it finds no host name for each connection
    columns = [
        subprocess.check_output([*alone, str(nodes)], env=env, text=True).splitlines() for nodes in _SIZES
    ]
    for cells in zip(*columns, strict=True):
        yield (
            f"| {cells[0].partition('|')[0]} | " + " | ".join(cell.partition("|")[2] for cell in cells) + " |"
        )


def _column(nodes: int) -> Iterator[tuple[str, str]]:
    from benchmarks import crowd

    costs: dict[str, Cost] = {}
    for ending, idle_s in (("lost leader", 0), ("notice", _IDLE_S)):
        with tempfile.TemporaryDirectory() as folder:
            costs |= Simulation(Path(folder), nodes).run(ending, idle_s)
    idle, lost = costs.pop("idle"), costs.pop("lost leader")
    for phase, cost in costs.items():
        cell = f"{cost.seconds:.2f} s; {cost.leader_cpu_s:.2f} s; {cost.messages:,}"
        yield f"Supervisors, {phase}: time; leader's CPU; messages", cell
    yield (
        "Idle: leader's CPU; messages a second",
        f"{idle.leader_cpu_s / idle.seconds:.1%}; {idle.messages / idle.seconds:,.0f}",
    )
    yield "Lost leader, until the last supervisor has left", f"{lost.seconds:.2f} s"
    for phase, (seconds, cpu_s) in crowd.measure(nodes).items():
        yield f"Ranks, {phase}: time; store's CPU", f"{seconds:.2f} s; {cpu_s:.2f} s"
    every = [idle, *costs.values(), lost]
    yield (
        "Requests to the scheduler: " + ", ".join(["idle", *costs, "lost leader"]),
        ", ".join(str(cost.slurm_calls) for cost in every),
    )
    yield "New files, in the same order", ", ".join(str(cost.new_files) for cost in every)


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for label, cell in _column(int(sys.argv[1])):
        print(f"{label}|{cell}")
