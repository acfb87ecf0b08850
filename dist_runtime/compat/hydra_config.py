"""A run's config as one rank should see it: the same folder and the same `${now:...}` for all."""

from datetime import datetime
from typing import Any

from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.hydra import Hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from dist_runtime.compat import frozen_code, hydra_plugins, hydra_versions
from dist_runtime.protocol.rank_messages import Assignment
from dist_runtime.record.plan import JOB_ID_MARK, Run, Sweep


def make_loader(sweep: Sweep) -> ConfigLoader:
    """Start Hydra with the search path that the sweep was submitted with."""
    hydra_plugins.scan()  # which registers the launchers' configs
    frozen_code.compose_from_copy()
    search_path = ConfigSearchPathImpl()
    for provider, path in sweep.search_path:
        search_path.append(provider, path)
    GlobalHydra.instance().clear()
    return Hydra.create_main_hydra2(sweep.task_name, search_path).config_loader


def compose(loader: ConfigLoader, assignment: Assignment) -> DictConfig:
    """Compose the config of a rank's run."""
    sweep, run = assignment.sweep, assignment.run
    hydra_overrides = sweep.hydra_overrides if run.hydra_overrides is None else run.hydra_overrides
    config = loader.load_configuration(sweep.config_name, [*hydra_overrides, *run.overrides], RunMode.RUN)
    frozen_code.name_original_sources(config.hydra.runtime.config_sources)
    submitted = datetime.fromtimestamp(sweep.created)
    hydra_versions.replace_resolver("now", lambda pattern: submitted.strftime(pattern))
    for cached in run.cached:
        OmegaConf.get_cache(config)[cached.resolver][tuple(cached.arguments)] = cached.value
    place_run(config, run, assignment.first_job_id)
    if assignment.rank != 0:
        config.hydra.output_subdir = None
        _log_to_own_stream(config.hydra)
    return config


def place_run(config: DictConfig, run: Run, job_id: str) -> None:
    """Give the config its run's number, job id and folder."""
    with open_dict(config.hydra):
        config.hydra.job.id = job_id
        config.hydra.job.num = run.index
        config.hydra.sweep.dir = run.sweep_dir.replace(JOB_ID_MARK, job_id)
        config.hydra.sweep.subdir = run.subdir.replace(JOB_ID_MARK, job_id)


def _log_to_own_stream(hydra: DictConfig) -> None:
    """Keep a rank out of rank 0's log files. Its own streams already lead to its own log."""
    logging: Any = OmegaConf.to_container(hydra.job_logging) if hydra.job_logging else {}
    handlers = logging.get("handlers") or {}
    root = (logging.get("root") or {}).get("handlers") or []
    to_files = {name for name, handler in handlers.items() if "filename" in handler}
    has_console = any(name not in to_files for name in root)
    for name in to_files:
        kept = {key: handlers[name][key] for key in ("formatter", "level") if key in handlers[name]}
        handlers[name] = {"class": "logging.StreamHandler", **kept}
    if has_console:
        logging["root"]["handlers"] = [name for name in root if name not in to_files]
    if to_files:
        hydra.job_logging = logging
