"""The public names. Everything in a submodule is internal.

They load on first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dist_runtime.rank.runtime import Runtime, distributed, init

__all__ = ["Runtime", "distributed", "init"]

_HOMES = {"Runtime": "runtime", "distributed": "runtime", "init": "runtime"}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for a lazy one

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.rank.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return __all__
