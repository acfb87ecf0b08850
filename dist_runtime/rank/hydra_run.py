"""What `init()` needs from the Hydra run that it is called in, if there is one."""

import logging
import os
import re
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from dist_runtime.protocol import placement
from dist_runtime.rank import link, warnings
from dist_runtime.record import folder


def identity() -> object:
    """An object that differs for each run in this process."""
    return HydraConfig.instance().cfg


def output_dir() -> Path:
    """The run's folder as this rank knows it. Without a supervisor, another rank's may differ."""
    if supervisor := link.current():
        return supervisor.assignment.output_dir
    return Path(HydraConfig.get().runtime.output_dir) if HydraConfig.initialized() else Path.cwd()


def original_cwd() -> Path:
    """The folder that the command was started in."""
    return Path(HydraConfig.get().runtime.cwd) if HydraConfig.initialized() else Path.cwd()


def check_launcher_is_used() -> None:
    """Without -m, Hydra drops the launcher in silence and the app trains on the login node.

    That is an error if the command names our launcher. If only the config does, it may be a debugging run.
    """
    if link.current() is not None or not HydraConfig.initialized():
        return
    hydra = HydraConfig.get()
    if hydra.mode is RunMode.MULTIRUN or not isinstance(hydra, DictConfig):
        return
    if not _is_ours(hydra):
        return
    overrides = map(str, OmegaConf.to_container(hydra.overrides.hydra) or [])
    if named := [text for text in overrides if re.match(r"\+*hydra[/.]launcher[=.]", text)]:
        raise CompactHydraException(
            f"{named[0]} has no effect without -m, so this would run here as a single process. "
            "Add -m (--multirun), also for one run."
        )
    if not (placement.in_parallel_step(os.environ) or "RANK" in os.environ):
        warnings.warn(
            "The config chooses a launcher, which has no effect without -m, so this runs here as a single "
            "process. Add -m (--multirun) to use it, or set hydra.mode=MULTIRUN in the config."
        )


def _is_ours(hydra: DictConfig) -> bool:
    """Whether the launcher is one of ours, by its target or else by a key that only ours have."""
    target = OmegaConf.select(hydra, "launcher._target_", default="")
    return "hydra_dist_launcher" in target or "rendezvous_timeout_s" in (hydra.get("launcher") or {})


def log_to_own_file(run_dir: Path, rank: int) -> None:
    """Give this rank a log file of its own.

    Where no supervisor stands between, Hydra has pointed every rank at the same log file.
    """
    root = logging.getLogger()
    shared = [handler for handler in root.handlers if isinstance(handler, logging.FileHandler)]
    if not shared or not HydraConfig.initialized():
        return
    path = folder.rank_log(run_dir, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    own = logging.FileHandler(path)
    own.setFormatter(shared[0].formatter)
    own.level, own.filters = shared[0].level, shared[0].filters
    for handler in shared:
        root.removeHandler(handler)
        handler.close()
    root.addHandler(own)
