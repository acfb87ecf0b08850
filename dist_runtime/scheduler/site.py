"""What a site's configuration says."""

import contextlib
import functools
import math
import os
import pwd
import re
from collections.abc import Callable, Mapping

from dist_runtime.scheduler import commands


def read_config(run: Callable[..., str] = commands.run) -> dict[str, str]:
    """The settings that `scontrol show config` prints."""
    return dict(re.findall(r"^(\w+) += *(.*)$", run("scontrol", "show", "config"), re.MULTILINE))


@functools.cache  # every shape of a sweep, and every batch of a sweeper, is checked against them
def read_partitions() -> list[dict[str, str]]:
    """The settings of each partition."""
    lines = commands.run("scontrol", "--oneliner", "show", "partition").splitlines()
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if line.startswith("PartitionName=")]


def kinds_of_node(partition: object) -> list[str]:
    """One line for each kind of node in a partition, or in all."""
    row = "--format=%R: %D nodes with %c CPUs, %m MB, GPUs %G"
    rows = commands.run(
        "sinfo", "--noheader", "--exact", row, *[f"--partition={partition}"] * bool(partition)
    )
    return rows.replace("(null)", "none").splitlines()[:20]


def accounts() -> list[str]:
    """The user's accounts, if the site keeps any."""
    return _from_sacctmgr("associations", "Account")


def default_account() -> str | None:
    """The account of a job that names none."""
    return next(iter(_from_sacctmgr("users", "DefaultAccount")), None)


def _from_sacctmgr(kind: str, column: str) -> list[str]:
    with contextlib.suppress(commands.SlurmError, KeyError):
        user = pwd.getpwuid(os.getuid()).pw_name
        answer = commands.run(
            "sacctmgr", "-np", "show", kind, f"user={user}", f"format={column}", timeout_s=15
        )
        return sorted({value for value, _ in commands.rows_in(answer, 2) if value})
    return []


def longest_array(config: Mapping[str, str]) -> int:
    """The most jobs that an array may have, which is 1 where arrays are off."""
    tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    size = int(config.get("MaxArraySize", 1))
    return max(1, min(size, int(tasks[1])) if tasks else size)


def longest_job_min(partitions: list[dict[str, str]], asked: str | None) -> float:
    """The longest time limit among the partitions that are asked for, or that of the default one."""
    chosen = [
        each
        for each in partitions
        if (each["PartitionName"] in asked.split(",") if asked else each.get("Default") == "YES")
    ]
    limits = [re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", each.get("MaxTime", "")) for each in chosen]
    minutes = ((int(at[1] or 0) * 24 + int(at[2])) * 60 + int(at[3]) if at else math.inf for at in limits)
    return max(minutes, default=math.inf)
