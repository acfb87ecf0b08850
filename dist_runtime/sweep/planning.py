"""From a run's overrides to all that is decided about it. Nothing here writes or submits."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from dist_runtime.errors import Refusal
from dist_runtime.record.plan import JOB_ID_MARK, CachedValue, Policy, Run
from dist_runtime.sweep import checks
from dist_runtime.sweep.request import notice_s
from dist_runtime.sweep.settings import Settings

# What Python, torch and their libraries read before Hydra would apply `env_set`. The rest of it stays
# out of the record, since it may hold secrets.
_READ_AT_STARTUP = re.compile(
    "PYTHON|LD_|OMP_|MKL_|OPENBLAS_|KMP_|CUDA_|CUBLAS_|HIP_|ROCR_|NCCL_|GLOO_|TORCH|PYTORCH_|TRITON_"
)


@dataclass(frozen=True)
class PlannedRun:
    run: Run
    settings: Settings
    config: DictConfig


def plan_run(loader: ConfigLoader, master: DictConfig, overrides: Sequence[str], index: int) -> PlannedRun:
    config = loader.load_sweep_config(master, list(overrides))
    with open_dict(config.hydra.job):
        config.hydra.job.id = JOB_ID_MARK
        config.hydra.job.num = index
    hydra = config.hydra
    try:
        with _as_current(config):
            keys: Any = OmegaConf.to_container(hydra.launcher, resolve=True, throw_on_missing=True)
            sweep_dir, subdir = str(hydra.sweep.dir), str(hydra.sweep.subdir)
            startup_env = _startup_env(hydra.job.env_set)
    except OmegaConfBaseException as error:
        raise Refusal(
            f"The folder or the launcher keys of run {index} cannot be worked out: {error}"
        ) from None
    run = Run(
        index=index,
        overrides=[*_texts(master.hydra.overrides.hydra), *overrides],
        sweep_dir=sweep_dir,
        subdir=subdir,
        startup_env=startup_env,
        cached=_cached_values(config),
    )
    return PlannedRun(run, checks.parse_settings(keys), config)


def group_by_settings(planned: list[PlannedRun]) -> list[list[PlannedRun]]:
    groups: dict[str, list[PlannedRun]] = {}
    for each in planned:
        groups.setdefault(repr(each.settings), []).append(each)
    return list(groups.values())


def make_policy(settings: Settings) -> Policy:
    return Policy(
        master_ports=checks.master_ports(settings),
        network_interface=settings.network_interface,
        rendezvous_timeout_s=settings.rendezvous_timeout_s,
        preload=checks.preloaded(settings),
        signal_delay_s=notice_s(settings),
        max_num_timeout=settings.max_num_timeout,
        max_restarts=settings.max_restarts,
        hang_timeout_s=settings.hang_timeout_s,
    )


@contextlib.contextmanager
def _as_current(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` resolve as it will in the run."""
    before = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(config)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before
        OmegaConf.set_readonly(config.hydra, False)


def _startup_env(env_set: DictConfig) -> dict[str, str]:
    """Those that are known already. A value that depends on the job or the rank is left to Hydra."""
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


def _texts(overrides: object) -> list[str]:
    return [str(text) for text in OmegaConf.to_container(overrides, resolve=False) or []]
