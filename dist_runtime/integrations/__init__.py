"""Callbacks for other people's training loops. Each module imports its framework, and loads on first use."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["lightning", "transformers"]

if TYPE_CHECKING:
    from dist_runtime.integrations import lightning, transformers
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")
