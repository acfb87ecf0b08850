"""From what the user wrote under `hydra.launcher` to settings that make sense, or a refusal."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from dist_runtime.errors import UsageError
from dist_runtime.sweep.plan import sbatch_options
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.system.hostlist import expand_hosts, inline_file
from dist_runtime.system.words import did_you_mean

_LEAST = {
    "nodes": 1, "tasks_per_node": 1, "ranks_per_node": 1, "gpus_per_rank": 1, "cpus_per_task": 1,
    "cpus_per_gpu": 1, "array_parallelism": 1, "rendezvous_timeout_s": 1, "timeout_min": 0,
    "gpus_per_node": 0, "gpus_per_task": 0, "mem_gb": 0, "signal_delay_s": 0, "max_num_timeout": 0,
    "max_restarts": 0, "hang_timeout_s": 1, "runs_per_job": 1, "runs_per_gpu": 1, "check_resume": 2,
}  # fmt: skip
_MOST_CHECKED_STEPS = 10_000
_BINDING = re.compile(r"(?i)(cpu|mem)[-_]bind|\b(numactl|taskset|hwloc-bind)\b")
_MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")


def parse_settings(keys: dict[str, Any], env: Mapping[str, str] | None = None) -> Settings:
    """Check the launcher keys, with what the `SBATCH_*` variables in `env` add to them.

    Raises UsageError with the key, the cause and the cure.
    """
    if problem := next(filter(None, map(why_unknown, keys)), None):
        raise UsageError(problem)
    try:
        settings = msgspec.convert(sbatch_options.as_keys(keys, env or {}), Settings, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{str(error).replace('$.', 'hydra.launcher.')}. Give a value of that type."
        ) from None
    for key, least in _LEAST.items():
        if (value := getattr(settings, key)) is not None and not value >= least:
            raise UsageError(f"hydra.launcher.{key}={value} is too small. Set it to {least} or more.")
    if (settings.check_resume or 0) > _MOST_CHECKED_STEPS:
        raise UsageError(
            f"hydra.launcher.check_resume={settings.check_resume} is too large, since every tensor is noted "
            f"at every step. Set it to {_MOST_CHECKED_STEPS} or less, and shorten the epochs if they are "
            "longer."
        )
    if settings.device not in ("auto", "cpu", "cuda"):
        raise UsageError(f"hydra.launcher.device={settings.device} is unknown. Use auto, cpu or cuda.")
    settings.runs_at_once = _runs_at_once(settings.runs_at_once)
    _check_memory(settings)
    _check_hosts(settings)
    return settings


def master_ports(settings: Settings) -> tuple[int, int] | None:
    """The lowest and highest port that `master_port` allows, or None for any."""
    if settings.master_port is None:
        return None
    match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", str(settings.master_port))
    low, high = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 0 < low <= high < 65536:
        raise UsageError(
            f"hydra.launcher.master_port={settings.master_port} is no port. Give one from 1 to 65535, "
            "a range such as 29500-29599, or null for any free port."
        )
    return low, high


def preloaded(settings: Settings) -> list[str] | None:
    """The modules to import before the ranks are forked, or None for no fork at all."""
    value = settings.preload
    if isinstance(value, bool):
        return [] if value else None
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names):
        raise UsageError(
            f"hydra.launcher.preload={value} names no modules. Give true, false or a list of them."
        )
    return names


def host_text(value: object) -> str | None:
    """`exclude` or `nodelist` in SLURM's notation."""
    return (",".join(map(str, value)) if isinstance(value, list) else str(value or "")) or None


def excluded_hosts(settings: Settings) -> str | None:
    """`exclude`, with a file's content in its place, since the nodes may not see that file."""
    return inline_file(host_text(settings.exclude) or "") or None


def why_unknown(key: str) -> str | None:
    """A message if this is no launcher key."""
    known = [field.name for field in dataclasses.fields(Settings)]
    if key in known:
        return None
    guess = did_you_mean(key, known)
    return (
        f"hydra.launcher.{key} is not a launcher key. {guess}"
        f"For an sbatch option, write +hydra.launcher.additional_parameters.{key}=VALUE."
    )


def has_own_binding(settings: Settings, env: Mapping[str, str]) -> bool:
    """Whether the user says on which CPUs tasks run. Inside a job, that looks like SLURM's default."""
    inherited = [] if "SLURM_JOB_ID" in env else [name for name in env if name.startswith("SLURM_")]
    words = [*(settings.srun_args or []), *(settings.setup or []), settings.python or "", *inherited]
    return any(_BINDING.search(word) for word in [*words, *settings.additional_parameters])


def _runs_at_once(value: object) -> int | str:
    text = "1" if value is None else str(value)
    if text != "auto" and not (text.isascii() and text.isdecimal() and int(text[:10])):
        raise UsageError(
            f"hydra.launcher.runs_at_once={value} is no number of runs. Give 1 or more, or auto."
        )
    return text if text == "auto" else int(text[:10])


def _check_memory(settings: Settings) -> None:
    given = [key for key in ("mem_gb", *_MEMORY) if getattr(settings, key) is not None]
    if len(given) > 1:
        raise UsageError(
            f"hydra.launcher.{given[0]} and {given[1]} both set the memory. Set one of them to null."
        )
    for key in _MEMORY:
        if (value := getattr(settings, key)) is not None and not re.fullmatch(r"(?i)\d+([KMGT]B?)?", value):
            raise UsageError(
                f"hydra.launcher.{key}={value} is no amount of memory. Write it as 4000M or 64G."
            )


def _check_hosts(settings: Settings) -> None:
    wanted = _hosts("nodelist", host_text(settings.nodelist))
    excluded = _hosts("exclude", excluded_hosts(settings))
    if wanted and len(wanted) < settings.nodes:
        raise UsageError(
            f"hydra.launcher.nodelist names {len(wanted)} of the {settings.nodes} nodes that you ask for. "
            "Name more, lower hydra.launcher.nodes, or use exclude instead."
        )
    if both := sorted(set(wanted) & set(excluded)):
        raise UsageError(f"{both[0]} is in hydra.launcher.nodelist and in exclude. Take it out of one.")


def _hosts(key: str, text: str | None) -> list[str]:
    if text is None or "/" in text:  # SLURM takes a path for a file of names
        return []
    try:
        return expand_hosts(text)
    except ValueError as error:
        raise UsageError(f"hydra.launcher.{key}={text[:200]!r} cannot be used: {error}.") from None
