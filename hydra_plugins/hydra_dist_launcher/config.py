from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore

from dist_runtime.compat import hydra_presets
from dist_runtime.sweep.plan.settings import Keys


@dataclass
class DistSlurmConf(Keys):
    _target_: str = "hydra_plugins.hydra_dist_launcher.launcher.DistSlurmLauncher"


@dataclass
class DistLocalConf(Keys):
    _target_: str = "hydra_plugins.hydra_dist_launcher.launcher.DistLocalLauncher"


@dataclass
class DistSearchConf:
    """docs/search.md explains each key."""

    _target_: str = "hydra_plugins.hydra_dist_launcher.sweeper.DistSearchSweeper"
    _recursive_: bool = False  # a sampler's `_target_` only names it
    params: dict[str, Any] | None = None
    n_trials: int = 20
    n_jobs: int | None = None
    direction: Any = "minimize"
    metric: str | None = None
    sampler: Any = "tpe"
    seed: int | None = None
    early_stopping: Any = field(default_factory=lambda: {"min_steps": None, "reduction_factor": 3})

    # So that a config for Hydra's Optuna sweeper carries over
    storage: Any = None
    study_name: Any = None
    max_failure_rate: Any = None


ConfigStore.instance().store(
    group="hydra/sweeper", name="dist_search", node=DistSearchConf, provider="dist_launcher"
)
for _name, _node in (("dist_slurm", DistSlurmConf), ("dist_local", DistLocalConf)):
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="dist_launcher")

hydra_presets.retarget("launcher", {node.__name__: node._target_ for node in (DistSlurmConf, DistLocalConf)})
hydra_presets.retarget("sweeper", {DistSearchConf.__name__: DistSearchConf._target_})
