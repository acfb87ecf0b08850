"""Hydra's scan for plugins, which the fork server makes once for all of its ranks."""

import copy
import importlib
from typing import Any

_scanned: list[str] | None = None


def scan() -> None:
    """Have Hydra find its plugins. It looks again only if the app has added a folder of them since."""
    from hydra.core.plugins import Plugins

    global _scanned
    before, _scanned = _scanned, list(importlib.import_module("hydra_plugins").__path__)
    plugins = Plugins.instance()
    if before is not None and set(before) != set(_scanned):
        Plugins.__init__(plugins)
    _share_config_store()


def _share_config_store() -> None:
    """Keep each composition from copying the whole ConfigStore, which may hold hundreds of configs.

    Hydra copies its sources only to change the list of them, and copies again each config that it loads.
    """
    from hydra._internal.sources_registry import SourcesRegistry

    source: Any = SourcesRegistry.instance().resolve("structured")
    source.__deepcopy__ = lambda original, _memo: copy.copy(original)
