from dataclasses import dataclass

from hydra.core.config_store import ConfigStore

from dist_runtime.sweep.plan.settings import Settings


@dataclass
class DistSlurmConf(Settings):
    _target_: str = "hydra_plugins.hydra_dist_launcher.launcher.DistSlurmLauncher"


@dataclass
class DistLocalConf(Settings):
    _target_: str = "hydra_plugins.hydra_dist_launcher.launcher.DistLocalLauncher"


for _name, _node in (("dist_slurm", DistSlurmConf), ("dist_local", DistLocalConf)):
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="dist_launcher")
