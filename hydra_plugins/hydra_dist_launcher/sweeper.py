from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class DistSearchSweeper(Sweeper):
    """Hands the whole search to one of our launchers, whose jobs then carry it on by themselves."""

    def __init__(self, **_keys: Any) -> None:
        """The launcher reads the keys from the config."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config, self.hydra_context = config, hydra_context
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> None:
        if (search := getattr(self.launcher, "dist_search", None)) is None:
            raise CompactHydraException(
                "hydra/sweeper=dist_search needs one of our launchers. Add hydra/launcher=dist_slurm or "
                "dist_local."
            )
        search(arguments)
