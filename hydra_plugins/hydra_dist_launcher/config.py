from dataclasses import dataclass

from hydra.core.config_store import ConfigStore

from dist_runtime.compat import hydra_presets
from dist_runtime.sweep.plan.settings import Keys


@dataclass
class DistSlurmConf(Keys):
    _target_: str = "hydra_plugins.hydra_dist_launcher.launcher.DistSlurmLauncher"


@dataclass
class DistLocalConf(Keys):
    _target_: str = "hydra_plugins.hydra_dist_launcher.launcher.DistLocalLauncher"


for _name, _node in (("dist_slurm", DistSlurmConf), ("dist_local", DistLocalConf)):
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="dist_launcher")

hydra_presets.retarget({node.__name__: node._target_ for node in (DistSlurmConf, DistLocalConf)})
