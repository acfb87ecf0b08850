"""Which folders the app's code and configs are in."""

import os
import sys
from pathlib import Path
from typing import Any

import dist_runtime
from dist_runtime.compat.frozen_code import folder_of_package
from dist_runtime.record.plan import Code, Replay, Sweep
from dist_runtime.system import git


def find_code(sweep: Sweep, config_sources: list[Any]) -> Code:
    """The app's project, and the user's other folders that imports and configs come from."""
    ours = Path(dist_runtime.__file__).resolve().parents[1]
    places = [folder_of_package(each.path) if each.schema == "pkg" else each.path for each in config_sources]
    searched = list(filter(_is_the_users, (Path(place).resolve() for place in places if place)))
    others = [*(Path(entry).resolve() for entry in (*sys.path, *_editable_packages())), *searched]
    roots = [path for path in others if _is_the_users(path) and path != ours]
    if isinstance(sweep.app, Replay) and not _is_installed(home := Path(sweep.app.import_root).resolve()):
        roots.insert(0, git.top_of(home) or home)
    return Code(list(dict.fromkeys(map(str, roots))), list(map(str, searched)))


def _editable_packages() -> list[str]:
    """The folders of the editable installs that setuptools maps in an import hook, and not in sys.path."""
    finders = (module for name, module in list(sys.modules.items()) if name.startswith("__editable__"))
    paths = (Path(path) for finder in finders for path in getattr(finder, "MAPPING", {}).values())
    return [str(path if path.is_dir() else path.parent) for path in paths]


def _is_installed(path: Path) -> bool:
    prefixes = (Path(prefix, "lib").resolve() for prefix in (sys.prefix, sys.base_prefix))
    return any(map(path.is_relative_to, prefixes)) or bool(
        {"site-packages", "dist-packages"} & set(path.parts)
    )


def _is_the_users(path: Path) -> bool:
    """Whether a folder holds the user's own code, and not a site's module or a `pip install --target`."""
    is_theirs = path.is_dir() and os.access(path, os.W_OK)
    return is_theirs and not _is_installed(path) and not any(path.glob("*.dist-info"))
