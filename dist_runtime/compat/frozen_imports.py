"""Taking code and configs from the sweep's copy.

Only their content comes from there. `__file__` and the working folder stay as they were, so data, compiled
extensions and outputs are found as under `python app.py`.
"""

import functools
import importlib.util
import io
import linecache
import multiprocessing.spawn
import os
import sys
from dataclasses import dataclass
from importlib import machinery
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

from dist_runtime.compat import guards, internals
from dist_runtime.errors import StartupError
from dist_runtime.record.plan import Code

_LOADERS = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
]


@functools.cache
def _frozen_copy_folder(copy: str, roots: tuple[str, ...], folder: str) -> str | None:
    real = os.path.realpath(folder)
    is_frozen = any(os.path.commonpath([real, root]) == root for root in roots) and os.path.isdir(copy + real)
    return copy + real if is_frozen else None


@dataclass(frozen=True)
class Frozen:
    """Maps the app's folders and files to their frozen copies."""

    copy: str
    roots: tuple[str, ...]

    def __reduce__(self) -> tuple[object, ...]:
        """Freeze a spawned worker's imports too: it unpickles this before it imports anything of the app."""
        return import_from, (Code(list(self.roots), copy=self.copy),)

    def folder(self, path: str) -> str | None:
        return _frozen_copy_folder(self.copy, self.roots, os.path.abspath(path))

    def file(self, path: str) -> str | None:
        for folder, name in map(
            os.path.split, [path, *([os.path.realpath(path)] if os.path.islink(path) else [])]
        ):
            if (frozen_copy := self.folder(folder)) and os.path.isfile(f"{frozen_copy}/{name}"):
                return f"{frozen_copy}/{name}"
        return None


_active: Frozen | None = None


def import_from(code: Code) -> None:
    """Have this process read the app's modules from the frozen copy, if there is one."""
    global _active
    if code.copy is None or _active is not None:
        return
    if not os.path.isdir(code.copy):
        raise StartupError(
            f"The sweep's copy of the code, {code.copy}, is gone. Use `dist-sweep resume --new-code`."
        )
    guards.check(internals.GET_CODE, internals.OPEN_CODE, internals.SPAWN_DATA)
    frozen = _active = Frozen(code.copy, tuple(code.roots))
    get_code, open_code = SourceFileLoader.get_code, io.open_code
    get_preparation_data = multiprocessing.spawn.get_preparation_data

    def get_frozen_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if (frozen_copy := _source_of(frozen, loader.path)) is None:
            return get_code(loader, name)
        compiled = get_code(SourceFileLoader(name, frozen_copy), name)
        return compiled and _renamed(compiled, loader.path)

    SourceFileLoader.get_code = get_frozen_code  # type: ignore[method-assign, assignment]
    io.open_code = lambda path: open_code(_source_of(frozen, path) or path)  # by which runpy reads a script
    multiprocessing.spawn.get_preparation_data = lambda name: {**get_preparation_data(name), "frozen": frozen}
    sys.path_hooks.insert(0, functools.partial(_Finder, frozen))
    sys.path_importer_cache.clear()


def compose_from_copy() -> None:
    """Have Hydra read the app's configs from the frozen copy.

    This works below the search path, since a config can add to that with `hydra.searchpath`.
    """
    from hydra._internal.sources_registry import SourcesRegistry

    if (frozen := _active) is None:
        return
    kinds: dict[str, Any] = SourcesRegistry.instance().types
    from_folder, from_package = kinds["file"], kinds["pkg"]

    def source(provider: str, path: str) -> Any:
        is_package = path.startswith("pkg://")
        place = folder_of_package(path.removeprefix("pkg://")) if is_package else path.removeprefix("file://")
        if frozen_copy := place and frozen.folder(place):
            return from_folder(provider, frozen_copy)
        return (from_package if is_package else from_folder)(provider, path)

    kinds.update(file=source, pkg=source)


class _Finder:
    """Finds the modules that a folder had when it was copied, and then those that were left out."""

    def __init__(self, frozen: Frozen, entry: str) -> None:
        if (frozen_copy := frozen.folder(entry)) is None:
            raise ImportError
        self._frozen_copy, self._entry = frozen_copy, os.path.abspath(entry)
        self._in_copy = machinery.FileFinder(frozen_copy, *_LOADERS)
        self._in_place = machinery.FileFinder(entry, *_LOADERS) if os.path.isdir(entry) else self._in_copy

    def find_spec(self, name: str, target: object = None) -> ModuleSpec | None:
        spec: ModuleSpec | None = self._in_copy.find_spec(name)
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            spec = self._in_place.find_spec(name) or spec
            if spec is not None and spec.loader is None:  # a namespace package
                spec.submodule_search_locations = list(
                    map(self._in_original, spec.submodule_search_locations or [])
                )
            return spec
        return importlib.util.spec_from_file_location(name, self._in_original(spec.loader.path))

    def iter_modules(self, prefix: str = "") -> Any:
        import pkgutil

        listed = (pkgutil.iter_importer_modules(each, prefix) for each in (self._in_place, self._in_copy))  # type: ignore[attr-defined]
        return sorted({name: is_package for each in listed for name, is_package in each}.items())

    def invalidate_caches(self) -> None:
        self._in_place.invalidate_caches()

    def _in_original(self, path: str) -> str:
        return (
            self._entry + path.removeprefix(self._frozen_copy) if path.startswith(self._frozen_copy) else path
        )


def _source_of(frozen: Frozen, path: str) -> str | None:
    """The frozen copy of a source file. From now on tracebacks and `inspect` show its lines too."""
    if (frozen_copy := frozen.file(path)) is not None:
        linecache.cache[path] = (0, None, linecache.getlines(frozen_copy), path)
    return frozen_copy


def _renamed(code: CodeType, filename: str) -> CodeType:
    inner = (_renamed(each, filename) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(inner))


def folder_of_package(name: str) -> str | None:
    """The folder of an importable package, or None."""
    try:
        spec = importlib.util.find_spec(name.replace("/", "."))
    except (ImportError, ValueError):
        return None
    return next(iter(spec.submodule_search_locations or []), None) if spec else None
