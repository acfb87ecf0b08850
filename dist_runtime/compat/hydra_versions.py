"""Where Hydra 1.3 and 1.4 differ for us: the execution whitelist, and how a resolver is registered."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.types import HydraContext
from omegaconf import OmegaConf

_policy: Any = None
if "execution_whitelist" in HydraContext.__dataclass_fields__:
    _policy = importlib.import_module("hydra._internal.execution_policy")


def active_whitelist() -> object:
    """The execution whitelist that is in force, or None before Hydra 1.4."""
    return _policy._get_active_execution_whitelist() if _policy else None


def whitelisting(whitelist: object) -> Any:
    """A context in which this execution whitelist is in force."""
    return _policy.execution_whitelist(whitelist, reset=True) if _policy else contextlib.nullcontext()


def make_context(loader: ConfigLoader, callbacks: Callbacks) -> HydraContext:
    """The `HydraContext` that `run_job` needs."""
    extra: dict[str, Any] = {"execution_whitelist": active_whitelist()} if _policy else {}
    return HydraContext(config_loader=loader, callbacks=callbacks, **extra)


def replace_resolver(name: str, resolver: Callable[[str], str]) -> None:
    """Register a caching resolver in place of one with the same name."""
    register: Any = OmegaConf.register_resolver if _policy else OmegaConf.register_new_resolver
    register(name, resolver, use_cache=True, replace=True)
