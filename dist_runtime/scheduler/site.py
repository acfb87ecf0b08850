"""What a site's configuration says."""

import re
from collections.abc import Mapping

from dist_runtime.scheduler import commands


def read_config() -> dict[str, str]:
    return dict(re.findall(r"^(\w+) += *(.*)$", commands.run("scontrol", "show", "config"), re.MULTILINE))


def read_partitions() -> list[dict[str, str]]:
    lines = commands.run("scontrol", "--oneliner", "show", "partition").splitlines()
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.startswith("PartitionName=")]


def longest_array(config: Mapping[str, str]) -> int:
    """1 where arrays are off."""
    tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    size = int(config.get("MaxArraySize", 1))
    return max(1, min(size, int(tasks[1])) if tasks else size)
