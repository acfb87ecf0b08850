"""Starting our launcher or sweeper for a preset that extends our config, but still has another's `_target_`.

Hydra would hand our keys to the other plugin, and none of our code would run to say why that fails.
"""

from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf, read_write

_REPLACED = ("hydra_plugins.hydra_submitit_launcher.", "hydra_plugins.hydra_optuna_sweeper.")


def retarget(group: str, targets: Mapping[str, str]) -> None:
    """Give such a preset the target of the config that it extends. `targets` has them by class name."""
    from hydra.core.plugins import Plugins

    # No guard that could warn or raise, since this runs in every Hydra app.
    original: Any = getattr(Plugins, f"instantiate_{group}", None)
    if original is None or hasattr(original, "retargets"):
        return

    def instantiate(*args: Any, **kwargs: Any) -> Any:
        preset = kwargs["config"].hydra[group] if "config" in kwargs else None
        kind = OmegaConf.get_type(preset)
        if preset and kind and kind.__name__ in targets and preset._target_.startswith(_REPLACED):
            with read_write(preset):
                preset._target_ = targets[kind.__name__]
        return original(*args, **kwargs)

    vars(instantiate)["retargets"] = True
    setattr(Plugins, f"instantiate_{group}", instantiate)
