"""The public names. Everything in a submodule is internal, but for the callbacks in `integrations`.

They load on first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dist_runtime import integrations
    from dist_runtime.cli.results import load_results
    from dist_runtime.errors import Interrupted
    from dist_runtime.rank.checkpoint.checkpointer import Checkpointer
    from dist_runtime.rank.checkpoint.loading import load_checkpoint
    from dist_runtime.rank.metric_log import log_metrics
    from dist_runtime.rank.runtime import Runtime, distributed, init
    from dist_runtime.rank.staging import stage
    from dist_runtime.rank.stopping import should_stop

__all__ = [
    "Checkpointer",
    "Interrupted",
    "Runtime",
    "distributed",
    "init",
    "integrations",
    "load_checkpoint",
    "load_results",
    "log_metrics",
    "should_stop",
    "stage",
]

_HOMES = {
    "Checkpointer": "rank.checkpoint.checkpointer",
    "Interrupted": "errors",
    "Runtime": "rank.runtime",
    "distributed": "rank.runtime",
    "init": "rank.runtime",
    "load_checkpoint": "rank.checkpoint.loading",
    "load_results": "cli.results",
    "log_metrics": "rank.metric_log",
    "should_stop": "rank.stopping",
    "stage": "rank.staging",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for a lazy one

    def __getattr__(name: str) -> object:
        if name == "integrations":
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
