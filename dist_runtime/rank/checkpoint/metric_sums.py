"""The state of torchmetrics' metrics, which differs by rank and which `state_dict()` leaves out."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn


def capture(modules: Mapping[str, nn.Module]) -> dict[str, dict[str, Any]]:
    """The state of each of these modules that is a metric."""
    return {
        name: {key: getattr(metric, key) for key in (*metric._defaults, "_update_count")}
        for name, metric in _metrics(modules).items()
    }


def apply(modules: Mapping[str, nn.Module], saved: dict[str, dict[str, Any]]) -> None:
    """Put back what `capture` returned."""
    for name, metric in _metrics(modules).items():
        if name in saved:
            metric.reset()  # which forgets the value that it last computed
            for key, value in saved[name].items():
                setattr(metric, key, value)


def _metrics(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    torchmetrics = sys.modules.get("torchmetrics")
    kind = torchmetrics.Metric if torchmetrics else ()
    return {name: module for name, module in modules.items() if isinstance(module, kind)}
