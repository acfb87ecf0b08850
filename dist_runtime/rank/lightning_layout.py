"""Has an unchanged Lightning app train on the launcher's ranks.

Lightning takes its world from `devices` and `num_nodes`. With their defaults it trains alone in every rank,
and with `SLURMEnvironment` it takes a task for a rank.
"""

import os
import re
from collections.abc import Callable
from typing import Any

import wrapt

from dist_runtime.errors import StartupError
from dist_runtime.rank import placement, signals
from dist_runtime.record.plan import Layout

_TRAINERS = ("lightning.pytorch.trainer", "pytorch_lightning.trainer")
_FABRICS = ("lightning.fabric.fabric", "lightning_fabric.fabric")
_ALL_DEVICES = ("auto", -1, "-1")


def adapt_on_import(layout: Layout) -> None:
    def construct(original: Callable[..., None], made: Any, args: Any, given: dict[str, Any]) -> None:
        is_alone = hasattr(made, "fit") and _asks_for_one_device(given, layout)
        original(*args, **(given if is_alone else fit_arguments(given, layout)))
        if not is_alone:
            check_world(made.strategy)

    def fit(original: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
        check_world(trainer.strategy)
        original(*args, **kwargs)

    def wrap_on_import(module: str, name: str, wrapper: Any) -> None:
        wrapt.register_post_import_hook(
            lambda found: wrapt.wrap_function_wrapper(found, name, wrapper), module
        )

    for package in _TRAINERS:
        wrap_on_import(f"{package}.trainer", "Trainer.__init__", construct)
        wrap_on_import(f"{package}.trainer", "Trainer.fit", fit)
        wrap_on_import(
            f"{package}.connectors.signal_connector",
            "_SignalConnector.register_signal_handlers",
            lambda register, *_: signals.keeping_sigterm(register),
        )
    for module in _FABRICS:
        wrap_on_import(module, "Fabric.__init__", construct)


def fit_arguments(given: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Fill in what the app has left open, and refuse what it says against the layout."""
    devices, nodes = given.get("devices", "auto"), given.get("num_nodes", layout.nodes)
    is_open = devices in _ALL_DEVICES
    if nodes != layout.nodes or not (is_open or _count(devices) == layout.ranks_per_node):
        said = ", ".join(f"{name}={given[name]!r}" for name in ("devices", "num_nodes") if name in given)
        raise _disagreement(f"Lightning is given {said}", layout.nodes, layout.ranks_per_node)
    fitted = {**given, "num_nodes": nodes, "devices": layout.ranks_per_node if is_open else devices}
    accelerator = given.get("accelerator", "auto")
    if layout.device == "cpu" and accelerator == "auto" and layout.world_size > 1:
        fitted["accelerator"] = "cpu"
    if layout.device == "cuda" and accelerator != "cpu" and isinstance(fitted["devices"], int):
        fitted["devices"] = list(range(0, layout.gpus_per_node, layout.gpus_per_rank))
    if isinstance(strategy := given.get("strategy"), str):
        fitted["strategy"] = re.sub("^ddp_(spawn|fork|notebook)", "ddp", strategy)
    if (plugins := given.get("plugins")) is not None:
        plugins = plugins if hasattr(plugins, "__iter__") else [plugins]
        fitted["plugins"] = [each for each in plugins if not hasattr(each, "creates_processes_externally")]
    return fitted


def check_world(strategy: Any) -> None:
    """Against the ranks that there are, if anything but Lightning itself has started them."""
    place = placement.detect(os.environ)
    if place.world_size == 1 and "RANK" not in os.environ:
        return
    name = type(strategy).__name__
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise StartupError(f"This {name} would start processes in every rank. Leave out its start_method.")
    if (strategy.global_rank, strategy.world_size) != (place.rank, place.world_size):
        what = f"Lightning's {name} would train in a world of {strategy.world_size}"
        raise _disagreement(what, place.num_nodes, place.local_world_size)


def _asks_for_one_device(given: dict[str, Any], layout: Layout) -> bool:
    """That is how Lightning advises to test, on one rank. Whether it is to train shows only in `fit`."""
    nodes = given.get("num_nodes", layout.nodes if layout.ranks_per_node == 1 else 1)
    is_one = _count(given.get("devices", "auto")) == nodes == 1
    return is_one and layout.world_size > 1 and given.get("strategy", "auto") == "auto"


def _count(devices: Any) -> int | None:
    if devices in _ALL_DEVICES:
        return None
    if isinstance(devices, str):
        return len(list(filter(str.strip, devices.split(",")))) if "," in devices else int(devices)
    return devices if isinstance(devices, int) else len(devices)


def _disagreement(what: str, nodes: int, per_node: int) -> StartupError:
    return StartupError(
        f"{what}, but this run has {nodes} x {per_node} ranks. Give Lightning devices={per_node} and "
        f"num_nodes={nodes} (under dist_slurm and dist_local you can leave both out), or change "
        "hydra.launcher.nodes and gpus_per_node or ranks_per_node."
    )
