"""Launcher keys as a request to SLURM, by pure functions."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Layout
from dist_runtime.scheduler.logs import LogFolder
from dist_runtime.scheduler.script import Directives, Request
from dist_runtime.sweep.plan import validation
from dist_runtime.sweep.plan.layout import gres_gpus
from dist_runtime.sweep.plan.settings import Settings

_AS_GIVEN = (
    "partition", "qos", "comment", "constraint", "account", "gres", "mem", "mem_per_gpu", "mem_per_cpu",
    "mail_user", "mail_type", "dependency", "exclusive",
)  # fmt: skip


@dataclass(frozen=True)
class Place:
    """Where a job finds the record, its working folder and its Python."""

    record: SweepRecord
    cwd: str
    executable: str


def notice_s(settings: Settings) -> int:
    """`signal_delay_s`, cut down where it would take more than half of a short job."""
    limit_s = settings.timeout_min * 60
    is_known = limit_s > 0 and "time" not in settings.additional_parameters
    return limit_s // 4 if is_known and settings.signal_delay_s > limit_s / 2 else settings.signal_delay_s


def make_request(
    settings: Settings, layout: Layout, array: tuple[int, int], place: Place, arguments: list[str]
) -> Request:
    """The request for one array. `array` is the number of its jobs, and how many may run at once."""
    count, at_once = array
    if not settings.use_srun and layout.tasks > 1:
        raise UsageError(
            f"hydra.launcher.use_srun=false can start only one task, not {layout.tasks}. Set it to true."
        )
    directives = {"chdir": place.cwd, **_directives(settings, layout)}
    if count > 1:
        directives["array"] = f"0-{count - 1}%{min(count, at_once)}"
    # SLURM 22.05 and 23.02 do not hand the job's CPUs per task on to srun.
    cpus = [f"--cpus-per-task={directives['cpus-per-task']}"] if directives.get("cpus-per-task") else []
    shape = [f"--nodes={layout.nodes}", f"--ntasks={layout.tasks}", *cpus]
    return Request(
        directives=directives,
        logs=log_folder(settings.submitit_folder, place.record.sweep_dir, Path(place.cwd)),
        is_array=count > 1,
        stderr_to_stdout=settings.stderr_to_stdout,
        setup=settings.setup or [],
        teardown=settings.teardown or [],
        srun_arguments=[*shape, *(settings.srun_args or [])] if settings.use_srun else None,
        command=f"{settings.python or shlex.quote(place.executable)} {shlex.join(arguments)}",
        relay_prefix=place.record.relay_dir("") if settings.python else None,
    )


def log_folder(submitit_folder: str, sweep_dir: Path, cwd: Path) -> LogFolder:
    """Split at the first `%j`, `%A` or `%a` that is not part of the sweep's or the working folder's name."""
    path = Path(os.path.normpath(cwd / os.path.expanduser(submitit_folder)))
    base = next((known for known in (sweep_dir, cwd) if path.is_relative_to(known)), Path(path.anchor))
    parts = list(path.relative_to(base).parts)
    while parts and not re.search("%[jAat]", parts[0]):
        base /= parts.pop(0)
    if "\\" in str(path) or any("%t" in part for part in parts):
        raise UsageError(
            f"SLURM cannot write its logs to {path}. Set hydra.launcher.submitit_folder to a path "
            "without a backslash or %t."
        )
    return LogFolder(base, "/".join(parts))


def _directives(settings: Settings, layout: Layout) -> Directives:
    # GPUs go per node, never per task: a rank that cannot see its peers' devices loses peer-to-peer.
    asks_per_node = (settings.gpus_per_node or settings.gpus_per_task) and not gres_gpus(settings.gres)
    # SLURM's own default is one CPU per task, for all of its ranks to share.
    one_per_rank = layout.ranks_per_task if layout.ranks_per_task > 1 and not settings.exclusive else None
    wanted = {
        **{key.replace("_", "-"): getattr(settings, key) for key in _AS_GIVEN},
        **({} if settings.mem_gb is None else {"mem": f"{settings.mem_gb}GB"}),
        "job-name": settings.name,
        "time": settings.timeout_min,
        "nodes": layout.nodes,
        "ntasks-per-node": layout.tasks_per_node,
        "cpus-per-task": layout.cpus_per_task or one_per_rank,
        "gpus-per-node": layout.gpus_per_node if asks_per_node else None,
        "nodelist": validation.host_text(settings.nodelist),
        "exclude": validation.host_text(settings.exclude),
        "signal": f"{'' if settings.use_srun else 'B:'}USR2@{notice_s(settings)}",
        "requeue": not settings.additional_parameters.get("no-requeue"),
    }
    given = {key: value for key, value in wanted.items() if value is not None and value is not False}
    return given | settings.additional_parameters
