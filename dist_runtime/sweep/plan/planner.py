"""From a run's overrides to all that is decided about it. Nothing here writes or submits."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from dist_runtime.compat.hydra_sweeps import Choices
from dist_runtime.errors import UsageError
from dist_runtime.record.plan import JOB_ID_MARK, CachedValue, Group, Run
from dist_runtime.record.search import Search
from dist_runtime.sweep.plan import presets, slots

# What Python, torch and their libraries read before Hydra would apply `env_set`. The rest of it stays
# out of the record, since it may hold secrets.
_READ_AT_STARTUP = re.compile(
    "PYTHON|LD_|OMP_|MKL_|OPENBLAS_|KMP_|CUDA_|CUBLAS_|HIP_|ROCR_|NCCL_|GLOO_|TORCH|PYTORCH_|TRITON_"
)
_SAME_FOR_ALL_RUNS = re.compile(
    r"\$\{((now|oc\.env|oc\.decode):[^${}]*|hydra[.:](sweep\.dir|job\.name|job\.id|runtime\.cwd))\}"
)
_NUMBER, _NUMBER_MARK = "${hydra.job.num}", "@JOB_NUM@"


@dataclass(frozen=True)
class PlannedRun:
    """A run with its launcher keys."""

    run: Run
    keys: dict[str, Any]  # the launcher's
    changes_dir: bool


class Planner:
    """Works out each run's folder and launcher keys.

    Composing is slow, so runs share one composition where nothing that we read can differ.
    """

    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._patterns: dict[tuple[str, ...], PlannedRun] = {}
        self._choices = Choices(loader, master)

    def plan(self, overrides: Sequence[str], index: int) -> PlannedRun:
        choices = self._choices.among(overrides)
        pattern = self._patterns.get(choices)
        if pattern is None:
            config = self.compose(overrides, index)
            if _varies(config):
                return _read(config, overrides, index)
            raw: Any = OmegaConf.to_container(config.hydra.sweep)
            config.hydra.sweep.subdir = str(raw["subdir"]).replace(_NUMBER, _NUMBER_MARK)
            pattern = self._patterns[choices] = _read(config, overrides, index)
        subdir = pattern.run.subdir.replace(_NUMBER_MARK, str(index))
        run = replace(pattern.run, index=index, overrides=list(overrides), subdir=subdir)
        return PlannedRun(run, pattern.keys, pattern.changes_dir)

    def compose(self, overrides: Sequence[str], index: int) -> DictConfig:
        config = self._loader.load_sweep_config(self._master, list(overrides))
        presets.complete(config)
        with open_dict(config.hydra.job):
            config.hydra.job.id = JOB_ID_MARK
            config.hydra.job.num = index
        return config


def group_by_keys(planned: list[PlannedRun], search: Search | None = None) -> list[Group]:
    """Put the runs that can be submitted together into groups."""
    groups: dict[str, Group] = {}
    for each in planned:
        # Runs that share a job share its fork server, and so what that was started with.
        env = each.run.startup_env if slots.shares_jobs(each.keys) else None
        groups.setdefault(repr((each.keys, env)), Group(each.keys, [], search)).runs.append(each.run)
    return list(groups.values())


@contextlib.contextmanager
def as_current(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` resolve as it will in the run."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def _varies(config: DictConfig) -> bool:
    hydra: Any = OmegaConf.to_container(config.hydra)
    subdir = str(hydra["sweep"]["subdir"]).replace(_NUMBER, "")
    read = [
        hydra["launcher"],
        hydra["sweep"]["dir"],
        subdir,
        *map(hydra["job"].get, ("name", "env_set", "chdir")),
    ]
    text = repr(read)
    while _SAME_FOR_ALL_RUNS.search(text):  # from the inside out
        text = _SAME_FOR_ALL_RUNS.sub("", text)
    return "${" in text


def _read(config: DictConfig, overrides: Sequence[str], index: int) -> PlannedRun:
    hydra = config.hydra
    try:
        with as_current(config):
            keys: Any = OmegaConf.to_container(hydra.launcher, resolve=True, throw_on_missing=True)
            sweep_dir, subdir = str(hydra.sweep.dir), str(hydra.sweep.subdir)
            startup_env, chdir = _startup_env(hydra.job.env_set), hydra.job.chdir
    except OmegaConfBaseException as error:
        raise UsageError(
            f"The folder or the launcher keys of run {index} cannot be worked out: {error}"
        ) from None
    keys.pop("_target_")
    if slots.is_packed(keys) and (
        lists := [name for name in hydra.job.env_set if str(name).endswith("_VISIBLE_DEVICES")]
    ):
        raise UsageError(
            f"hydra.job.env_set.{lists[0]} would show runs each other's GPUs, which runs_at_once divides "
            "among them. Take it out, and set it in the shell if need be."
        )
    changes_dir = str(hydra.runtime.get("version_base")) == "1.1" if chdir is None else bool(chdir)
    run = Run(index, list(overrides), sweep_dir, subdir, startup_env, _cached_values(config))
    return PlannedRun(run, keys, changes_dir)


def script_env() -> dict[str, str]:
    """The start-up variables that this process has set itself, as a script does above its imports."""
    at_start = psutil.Process().environ()
    names = filter(_READ_AT_STARTUP.match, os.environ)
    return {name: os.environ[name] for name in names if os.environ[name] != at_start.get(name)}


def _startup_env(env_set: DictConfig) -> dict[str, str]:
    """The variables of `env_set` that are read at start-up.

    A value that depends on the job or the rank is left to Hydra.
    """
    env = {}
    for name in filter(_READ_AT_STARTUP.match, map(str, env_set)):
        with contextlib.suppress(OmegaConfBaseException):
            env[name] = str(env_set[name])
    return {name: value for name, value in env.items() if JOB_ID_MARK not in value}


def _cached_values(config: DictConfig) -> list[CachedValue]:
    return [
        CachedValue(resolver, list(arguments), value)
        for resolver, answers in OmegaConf.get_cache(config).items()
        for arguments, value in answers.items()
        if type(value) in (str, int, float, bool, type(None))
    ]
