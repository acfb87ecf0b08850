"""Presets under `hydra/launcher/` that were written for the stock launcher."""

import dataclasses
from typing import Any

from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from dist_runtime.sweep import overrides
from dist_runtime.sweep.plan import sbatch_options
from dist_runtime.sweep.plan.settings import Keys

_STOCK = {"dist_slurm": "hydra/launcher/submitit_slurm", "dist_local": "hydra/launcher/submitit_local"}


def complete(config: DictConfig) -> None:
    """Add the defaults that a preset lacks if it names our `_target_`, but not our config."""
    launcher = config.hydra.launcher
    with read_write(launcher), open_dict(launcher):
        for key, value in dataclasses.asdict(Keys()).items():
            if key not in launcher.keys():  # noqa: SIM118, since `in` would resolve it
                launcher[key] = value


def why_ignored(loader: ConfigLoader, config: DictConfig) -> str:
    """A warning if the user has a preset under the stock launcher's name, and has chosen our bare config."""
    chosen = config.hydra.runtime.choices.get("hydra/launcher")
    given: Any = OmegaConf.to_container(config.hydra.launcher)
    defaults = dataclasses.asdict(Keys())
    for source in loader.get_sources() if chosen in _STOCK else []:
        stock = _STOCK[chosen]
        if source.scheme() == "structured" or not (source.available() and source.is_config(stock)):
            continue
        preset: Any = OmegaConf.to_container(source.load_config(stock).config)
        base = chosen
        if "hydra" in preset:  # `# @package _global_`
            preset, base = preset["hydra"].get("launcher") or {}, f"{chosen}@hydra.launcher"
        unset = (key for key in defaults if key != "_target_" and given[key] == defaults[key])
        if lost := [key for key in unset if preset.get(key, given[key]) not in (given[key], {})]:
            return (
                f"Warning: hydra/launcher={chosen} does not read {source.path}/{stock}.yaml, so these "
                f"jobs lack its {', '.join(lost)}. To use it, copy it to my_site.yaml in that folder, put "
                f"`defaults: [{base}]` above the copy's keys in place of any other defaults, and choose "
                "hydra/launcher=my_site."
            )
    return ""


def beaten_overrides(config: DictConfig) -> list[str]:
    """A warning for each launcher key on the command line whose place an sbatch option takes."""
    texts: Any = OmegaConf.to_container(config.hydra.overrides.hydra)  # as written, and not resolved
    given = {key.removeprefix("hydra.launcher.") for key in overrides.as_texts(texts)}
    nodes = {
        key: OmegaConf.select(config.hydra.launcher, key, throw_on_resolution_failure=False)
        for key in ("setup", "additional_parameters")
    }
    keys = {key: OmegaConf.to_container(node) for key, node in nodes.items() if OmegaConf.is_config(node)}
    return [
        f"hydra.launcher.{name} has no effect, since the sbatch option {option}={value} in "
        "additional_parameters or setup takes its place. Change that one, or take it out."
        for name in sorted(given)
        for option, value in sbatch_options.options_that_beat([name], keys).items()
    ]
