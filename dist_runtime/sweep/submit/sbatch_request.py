"""Launcher keys as a request to SLURM, by pure functions."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Layout, Slots
from dist_runtime.scheduler import shell
from dist_runtime.scheduler.logs import LogFolder
from dist_runtime.scheduler.script import Directives, Request
from dist_runtime.sweep.plan import sbatch_options, validation
from dist_runtime.sweep.plan.layout import gres_gpus
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.sweep.plan.slots import of_whole_job

_AS_GIVEN = (
    "partition", "qos", "comment", "constraint", "account", "gres", "mem", "mem_per_gpu", "mem_per_cpu",
    "mail_user", "mail_type", "dependency", "exclusive",
)  # fmt: skip
_ONE_SLOT = Slots()
_SRUN_COUNT = re.compile(r"(?:^| )(-[nN]|--ntasks|--nodes)[= ]?(\d{1,9})(?= |$)")


@dataclass(frozen=True)
class Place:
    """Where a job finds the record, its working folder and its Python."""

    record: SweepRecord
    cwd: str
    executable: str
    batch: int = 0
    is_wrapped: bool = False  # that Python is a script, as where a site keeps environments in containers
    site_variables: Mapping[str, str] = field(default_factory=dict)  # the user's settings for SLURM


def notice_s(settings: Settings) -> int:
    """`signal_delay_s`, cut down where it would take more than half of a short job."""
    options = settings.additional_parameters
    shortest = sbatch_options.minutes(options.get("time-min"))
    if not isinstance(shortest, int):
        shortest = 0 if "time" in options else settings.timeout_min
    return shortest * 15 if 0 < shortest * 30 < settings.signal_delay_s else settings.signal_delay_s


def make_request(
    settings: Settings,
    layout: Layout,
    array: tuple[int, int],
    place: Place,
    arguments: list[str],
    slots: Slots = _ONE_SLOT,
) -> Request:
    """The request for one array. `array` is the number of its jobs, and how many may run at once."""
    count, at_once = array
    gpus = slots.gpus(layout)
    settings, layout = of_whole_job(settings, layout, slots)
    if not settings.use_srun and layout.tasks > 1:
        raise UsageError(
            f"hydra.launcher.use_srun=false can start only one task, not {layout.tasks}. Set it to true."
        )
    if settings.use_srun:
        _check_srun_args(settings.srun_args or [], layout)
    directives = {"chdir": place.cwd, **_directives(settings, layout, gpus)}
    if count > 1:
        directives["array"] = f"0-{count - 1}%{min(count, at_once)}"
    # SLURM 22.05 and 23.02 do not hand the job's CPUs per task on to srun.
    cpus = [f"--cpus-per-task={directives['cpus-per-task']}"] if directives.get("cpus-per-task") else []
    shape = [f"--nodes={layout.nodes}", f"--ntasks={layout.tasks}", *cpus]
    if directives.get("ntasks-per-node") not in (None, layout.tasks_per_node):
        shape.append(f"--ntasks-per-node={layout.tasks_per_node}")
    record, may_be_contained = place.record, settings.python or settings.srun_args or place.is_wrapped
    return Request(
        directives=directives,
        logs=log_folder(settings.submitit_folder, place.record.sweep_dir, Path(place.cwd)),
        is_array=count > 1,
        stderr_to_stdout=settings.stderr_to_stdout,
        setup=settings.setup or [],
        teardown=settings.teardown or [],
        srun_arguments=shape if settings.use_srun else None,
        users_srun_arguments=(settings.srun_args or []) if settings.use_srun else [],
        command=f"{settings.python or shlex.quote(place.executable)} {shlex.join(arguments)}",
        is_wrapped=bool(settings.python) or place.is_wrapped,
        relay_prefix=record.relay_dir("") if may_be_contained else None,
        cwd=place.cwd,
        variables=place.site_variables,
        hidden_variables=sbatch_options.variables_to_hide(settings.additional_parameters),
        files=shell.Files(record.script_file(place.batch), record.failed_starts_dir, record.bad_nodes_dir),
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


def _check_srun_args(arguments: list[str], layout: Layout) -> None:
    """Refuse a count of tasks or nodes that would start other supervisors than the run waits for."""
    own = itertools.takewhile(lambda word: word.startswith("-") or word.isdecimal(), arguments)
    for option, count in _SRUN_COUNT.findall(" ".join(own)):  # the rest may be a wrapper's, like `nice -n 5`
        key, ours = (
            ("nodes", layout.nodes) if option in ("-N", "--nodes") else ("tasks_per_node", layout.tasks)
        )
        if int(count) != ours:
            raise UsageError(
                f"hydra.launcher.srun_args has {option} {count}, where the layout needs {ours}. Take it out, "
                f"and set hydra.launcher.{key}."
            )


def _directives(settings: Settings, layout: Layout, gpus_per_node: int) -> Directives:
    # GPUs go per node, never per task: a rank that cannot see its peers' devices loses peer-to-peer.
    asks_per_node = (settings.gpus_per_node or settings.gpus_per_task) and not gres_gpus(settings.gres)
    # SLURM's own default may be one CPU for all of a task's ranks. Room for a task per rank gives each one,
    # and leaves any better default in force, which --cpus-per-task would not. 26.05 refuses --mincpus.
    needs_floor = layout.ranks_per_task > 1 and not (layout.cpus_per_task or settings.exclusive is True)
    has_no_slots = "ntasks-per-node" in settings.additional_parameters
    wanted = {
        **{key.replace("_", "-"): getattr(settings, key) for key in _AS_GIVEN},
        **({} if settings.mem_gb is None else {"mem": f"{settings.mem_gb}GB"}),
        "job-name": settings.name,
        "time": settings.timeout_min,
        "nodes": layout.nodes,
        "ntasks-per-node": layout.ranks_per_node if needs_floor else layout.tasks_per_node,
        "cpus-per-task": layout.ranks_per_task if needs_floor and has_no_slots else layout.cpus_per_task,
        "ntasks": _tasks_if_not_per_node(settings, layout),
        "gpus-per-node": gpus_per_node if asks_per_node else None,
        "nodelist": validation.host_text(settings.nodelist),
        "exclude": validation.excluded_hosts(settings),
        "signal": f"{'' if settings.use_srun else 'B:'}USR2@{notice_s(settings)}",
        "requeue": not settings.additional_parameters.get("no-requeue"),
    }
    given = {key: value for key, value in wanted.items() if value is not None and value is not False}
    return given | settings.additional_parameters


def _tasks_if_not_per_node(settings: Settings, layout: Layout) -> int | None:
    """The job's tasks, where the user has removed an option that would have given them."""
    removed = [option for option, value in settings.additional_parameters.items() if value is None]
    lacks_tasks = "ntasks-per-node" in removed and layout.tasks_per_node > 1
    if ("nodes" in removed and layout.nodes > 1) or (
        lacks_tasks and (layout.nodes > 1 or "ntasks" in removed)
    ):
        raise UsageError(
            f"additional_parameters removes --{'ntasks-per-node' if lacks_tasks else 'nodes'}, without which "
            f"SLURM does not give {layout.tasks_per_node} tasks on each of {layout.nodes} nodes. Delete that "
            f"line, or set hydra.launcher.{'tasks_per_node' if lacks_tasks else 'nodes'}=1."
        )
    return layout.tasks if lacks_tasks else None
