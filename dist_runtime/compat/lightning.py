"""Has an unchanged Lightning app train on the launcher's ranks.

Lightning takes its world from `devices` and `num_nodes`. With their defaults it trains alone in every rank,
and with `SLURMEnvironment` it takes a task for a rank.
"""

import functools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import wrapt

from dist_runtime.compat import internals, sigterm
from dist_runtime.compat.guards import Internal, check, wrap_on_import
from dist_runtime.errors import StartupError
from dist_runtime.protocol import devices as gpus
from dist_runtime.protocol import placement
from dist_runtime.record.plan import Layout

_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
# By these an app on Lightning 1.x chooses its devices, and `devices` beside them would be a conflict.
_OLD_ARGUMENTS = {"gpus", "num_processes", "tpu_cores", "ipus", "distributed_backend"}
_ALL_DEVICES = ("auto", -1, "-1")

# The modules that set `rank_zero_only.rank` on import, and the variable that each takes it from.
RANK_KEEPERS = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}


def renew_rank() -> None:
    """Tell Lightning and torchmetrics this process's rank, if they were imported before it was forked."""
    for module, variable in RANK_KEEPERS.items():
        if module in sys.modules and check(replace(internals.RANK_ZERO_ONLY, module=module)):
            sys.modules[module].rank_zero_only.rank = int(os.environ[variable])


def adapt_on_import(layout: Layout) -> None:
    """Patch `Trainer` and `Fabric` to use the launcher's ranks, once the app imports them."""

    def construct(original: Callable[..., None], made: Any, args: Any, given: dict[str, Any]) -> None:
        is_alone = hasattr(made, "fit") and _asks_for_one_device(given, layout)
        # Before 1.6 a Trainer has no strategy, and we leave it as it is.
        is_as_given = is_alone or _OLD_ARGUMENTS & given.keys() or not hasattr(type(made), "strategy")
        original(*args, **(given if is_as_given else fit_arguments(given, layout)))
        if not is_alone and hasattr(made, "strategy"):
            check_world(made.strategy)

    def fit(original: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
        if hasattr(trainer, "strategy"):
            check_world(trainer.strategy)
        original(*args, **kwargs)

    def parse_devices(original: Callable[..., object], _: object, args: Any, kwargs: Any) -> object:
        """List each local rank's first GPU.

        Lightning gives local rank N the Nth of these, and cannot tell that each task sees other GPUs.
        """
        devices = args[0] if args else kwargs["devices"]
        if layout.device != "cuda" or _count(devices) != layout.ranks_per_node:
            return original(devices)
        visible = gpus.count_visible()
        if _is_a_list(devices) and visible >= layout.gpus_per_node:
            return original(devices)  # the app has chosen them one by one
        return [gpus.devices_in(layout, rank, visible)[0] for rank in range(layout.ranks_per_node)]

    def register_signal_handlers(original: Callable[[], None], *_: object) -> None:
        sigterm.keeping_sigterm(original)

    def keep_sigterm(connector: Internal, module: object) -> None:
        if hasattr(module, "SignalConnector"):  # its name in 1.x
            connector = replace(connector, name=connector.name.removeprefix("_"))
        wrap_on_import(connector, register_signal_handlers)

    for package in _TRAINERS:
        wrap_on_import(internals.TRAINER_INIT.in_package(_TRAINERS[0], package), construct)
        wrap_on_import(internals.TRAINER_FIT.in_package(_TRAINERS[0], package), fit)
        connector = internals.SIGNAL_HANDLERS.in_package(_TRAINERS[0], package)
        wrapt.register_post_import_hook(functools.partial(keep_sigterm, connector), connector.module)
    for package in _FABRICS:
        wrap_on_import(internals.FABRIC_INIT.in_package(_FABRICS[0], package), construct)
    for package in (*_TRAINERS, *_FABRICS):
        wrap_on_import(internals.PARSE_DEVICES.in_package(_TRAINERS[0], package), parse_devices)


def fit_arguments(given: dict[str, Any], layout: Layout) -> dict[str, Any]:
    """Fill in what the app has left open, and refuse what it says against the layout."""
    devices, nodes = given.get("devices", "auto"), given.get("num_nodes", 1)
    is_open = devices in _ALL_DEVICES
    # 1 is Lightning's default, which LightningCLI and hydra-zen pass on.
    if nodes not in (1, layout.nodes) or not (is_open or _count(devices) == layout.ranks_per_node):
        said = ", ".join(f"{name}={given[name]!r}" for name in ("devices", "num_nodes") if name in given)
        raise _disagreement(f"Lightning is given {said}", layout.nodes, layout.ranks_per_node)
    fitted = {**given, "num_nodes": layout.nodes, "devices": layout.ranks_per_node if is_open else devices}
    accelerator = given.get("accelerator", "auto")
    if layout.device == "cpu" and accelerator == "auto" and layout.world_size > 1:
        fitted["accelerator"] = "cpu"
    if isinstance(strategy := given.get("strategy"), str):
        fitted["strategy"] = re.sub("^ddp_(spawn|fork|notebook)", "ddp", strategy)
    if (plugins := given.get("plugins")) is not None:
        plugins = plugins if hasattr(plugins, "__iter__") else [plugins]
        fitted["plugins"] = [each for each in plugins if not hasattr(each, "creates_processes_externally")]
    return fitted


def check_world(strategy: Any) -> None:
    """Raise StartupError if Lightning's world differs from the ranks that something else has started."""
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
    """Whether this is a Trainer for one device, which is how Lightning advises to test.

    Whether it is meant to train shows only in `fit`.
    """
    nodes = given.get("num_nodes", layout.nodes if layout.ranks_per_node == 1 else 1)
    is_one = _count(given.get("devices", "auto")) == nodes == 1
    return is_one and layout.world_size > 1 and given.get("strategy", "auto") == "auto"


def _is_a_list(devices: Any) -> bool:
    return "," in devices if isinstance(devices, str) else not isinstance(devices, int)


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
