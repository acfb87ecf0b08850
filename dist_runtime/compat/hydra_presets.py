"""Starting our launcher for a preset that extends our config, but still has the stock launcher's `_target_`.

Hydra would hand our keys to the stock launcher, and none of our code would run to say why that fails.
"""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf, read_write

_STOCK = "hydra_plugins.hydra_submitit_launcher."


def retarget(targets: Mapping[str, str]) -> None:
    """Give such a preset the target of the config that it extends. `targets` has them by class name."""
    from hydra.core.plugins import Plugins

    # No guard that could warn or raise, since this runs in every Hydra app.
    instantiate: Any = getattr(Plugins, "instantiate_launcher", None)
    if instantiate is None or hasattr(instantiate, "retargets"):
        return

    def instantiate_launcher(*args: Any, **kwargs: Any) -> Any:
        launcher = kwargs["config"].hydra.launcher if "config" in kwargs else None
        kind = OmegaConf.get_type(launcher)
        if launcher and kind and kind.__name__ in targets and launcher._target_.startswith(_STOCK):
            with read_write(launcher):
                launcher._target_ = targets[kind.__name__]
        return instantiate(*args, **kwargs)

    vars(instantiate_launcher)["retargets"] = True
    Plugins.instantiate_launcher = instantiate_launcher  # type: ignore[method-assign]
