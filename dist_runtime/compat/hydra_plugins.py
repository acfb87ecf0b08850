"""Hydra's scan for plugins, which the fork server makes once for all of its ranks."""

import importlib

_scanned: list[str] | None = None


def scan() -> None:
    """Have Hydra find its plugins. It looks again only if the app has added a folder of them since."""
    from hydra.core.plugins import Plugins

    global _scanned
    before, _scanned = _scanned, list(importlib.import_module("hydra_plugins").__path__)
    plugins = Plugins.instance()
    if before is not None and set(before) != set(_scanned):
        Plugins.__init__(plugins)
