"""Imports and folder listings that show the app's modules as they were at submission.

Only the content comes from the copy, and all paths stay as they were. We patch below the import hooks, so
those of other packages, such as a type checker's, go on working on the frozen source.
"""

import contextlib
import copy
import filecmp
import functools
import importlib.util
import io
import json
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Any

VARIABLE = "DIST_RUNTIME_FROZEN"
LEFT_OUT = "left-out.json"  # in the copy: the modules that lay beside it and were not copied

_LOADERS = [
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
]
_RUN_SCRIPT = (
    "import os, runpy, sys; del sys.argv[0]; sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0])); "
    "runpy.run_path(os.path.abspath(sys.argv[0]), run_name='__main__')"
)
_listdir, _scandir, _stat = os.listdir, os.scandir, os.stat


class Frozen:
    """Maps the app's folders and files to their frozen copies."""

    def __init__(self, copy: str, roots: list[str], rewritten: Sequence[str] = ()) -> None:
        self.copy, self.roots = copy, roots
        self._rewritten = list(rewritten)  # by the run, though they have a frozen copy
        self.written: set[str] = set()  # by this process, so no edit of the user's
        self._folder = functools.lru_cache(4096)(self._find_folder)

    def folder(self, path: str) -> str | None:
        return self._folder(os.path.abspath(path))

    def note_written(self, path: str) -> None:
        """Have this process and its later children read a file that the run writes as it is."""
        if self.file(path):
            self._rewritten.append(os.path.realpath(path))
            os.environ[VARIABLE] = json.dumps([self.copy, self.roots, self._rewritten])
        self.written.add(os.path.realpath(path))

    def file(self, path: str) -> str | None:
        if self._rewritten and os.path.realpath(path) in self._rewritten:
            return None
        for folder, name in map(
            os.path.split, [path, *([os.path.realpath(path)] if os.path.islink(path) else [])]
        ):
            if (frozen_copy := self.folder(folder)) and os.path.isfile(f"{frozen_copy}/{name}"):
                return f"{frozen_copy}/{name}"
        return None

    def is_edited(self, path: str) -> bool:
        """Whether this file has a frozen copy, and is no longer the same."""
        frozen_copy = self.file(path)
        return frozen_copy is not None and not (
            os.access(path, os.R_OK) and filecmp.cmp(path, frozen_copy, False)
        )

    def changes(self, folder: object) -> tuple[set[str], set[str]]:
        """The modules and packages that have come into a folder since submission, and those that are gone."""
        path = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
        if not isinstance(path, str) or (frozen_copy := self.folder(path)) is None:
            return set(), set()
        then, now = modules_in(frozen_copy), modules_in(path)
        if self._left_out is None:
            return set(), then - now
        real, known = frozen_copy.removeprefix(self.copy), self._left_out | self.written
        return {name for name in now - then if f"{real}/{name}" not in known}, then - now

    @functools.cached_property
    def _left_out(self) -> set[str] | None:
        with contextlib.suppress(FileNotFoundError), open(f"{self.copy}/{LEFT_OUT}", "rb") as file:
            return set(json.load(file))
        return None  # in a copy that an earlier release has made

    def _find_folder(self, folder: str) -> str | None:
        real = os.path.realpath(folder)
        is_below_a_root = any(os.path.commonpath([real, root]) == root for root in self.roots)
        return self.copy + real if is_below_a_root and os.access(f"{self.copy}{real}/.", os.F_OK) else None


_frozen = Frozen("", [])


def modules_in(folder: str) -> set[str]:
    """The names of the Python files and the packages in a folder."""
    names = _listdir(folder) if os.access(folder, os.R_OK) else []
    packages = (
        name for name in filter(str.isidentifier, names) if os.access(f"{folder}/{name}/__init__.py", os.F_OK)
    )
    return {*packages, *(name for name in names if name.endswith(".py"))}


def freeze(copy: str, roots: list[str], rewritten: Sequence[str] = ()) -> Frozen:
    """Have this process, and each Python that it starts, read these folders' modules from the copy."""
    global _frozen
    _frozen = Frozen(copy, roots, rewritten)
    _patch_imports()
    _replace_in_os(_listdir, _list_as_submitted)
    _replace_in_os(_scandir, _scan_as_submitted)
    os.environ[VARIABLE] = json.dumps([copy, roots, rewritten])
    if not reaches_children(os.environ):
        os.environ["PYTHONPATH"] = ":".join(
            filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")])
        )
    # numba tells by a file's time whether its cache holds, so we must not share one with today's code.
    os.environ["NUMBA_CACHE_DIR"] = f"{copy}/__pycache__/numba"
    return _frozen


def reaches_children(environment: Any) -> bool:
    """Whether a Python that starts with this environment is frozen too."""
    return VARIABLE in environment and os.path.dirname(__file__) in environment.get("PYTHONPATH", "").split(
        ":"
    )


def freeze_child() -> None:
    """Freeze a Python that a rank has started."""
    frozen = freeze(*json.loads(os.environ[VARIABLE]))
    if sys.argv[0].endswith(".py") and frozen.is_edited(sys.argv[0]):  # which Python would read by itself
        flags = sys.orig_argv[: -len(sys.argv)]
        os.execv(sys.executable, [*flags, "-c", _RUN_SCRIPT, *sys.argv])


def _patch_imports() -> None:
    get_code, find_spec, open_code = SourceFileLoader.get_code, FileFinder.find_spec, io.open_code

    def get_frozen_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if (frozen_copy := _source_of(loader.path)) is None:
            return get_code(loader, name)
        compiled = get_code(_moved(loader, frozen_copy), name)
        return compiled and _renamed(compiled, loader.path)

    def find_frozen_spec(finder: FileFinder, name: str, target: Any = None) -> ModuleSpec | None:
        """The module that the folder had when it was copied, or else one that was left out."""
        if (frozen_copy := _frozen.folder(finder.path)) is None:
            return find_spec(finder, name, target)
        in_copy = _moved(finder, frozen_copy)
        in_copy.invalidate_caches()
        spec = find_spec(in_copy, name)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            return _in_place(spec, frozen_copy, finder.path)
        if spec is not None and spec.loader is None:  # a namespace package
            spec = _in_place(spec, frozen_copy, finder.path)
        return find_spec(finder, name, target) or spec

    SourceFileLoader.get_code = get_frozen_code  # type: ignore[method-assign, assignment]
    FileFinder.find_spec = find_frozen_spec  # type: ignore[method-assign, assignment]
    io.open_code = lambda path: open_code(_source_of(path) or path)  # by which runpy reads a script
    sys.path_hooks.append(_finder_of_a_removed_folder)
    sys.path_importer_cache.clear()


def _finder_of_a_removed_folder(entry: str) -> FileFinder:
    if _frozen.folder(entry) is None:
        raise ImportError
    return FileFinder(entry, *_LOADERS)


def _in_place(spec: Any, frozen_copy: str, folder: str) -> ModuleSpec | None:
    """A spec from the copy, with the paths that it would have in the app's folder."""

    def original(path: str) -> str:
        return folder + path.removeprefix(frozen_copy)

    if spec.loader is None:  # a namespace package
        spec.submodule_search_locations = list(map(original, spec.submodule_search_locations))
        return spec  # type: ignore[no-any-return]
    path = original(spec.origin)
    if not os.access(path, os.F_OK):
        _show_removed_files()
    return importlib.util.spec_from_file_location(spec.name, path, loader=_moved(spec.loader, path))


def _moved(owner: Any, path: str) -> Any:
    """A finder or a loader of the same kind, for another path."""
    moved = copy.copy(owner)
    moved.path = path
    return moved


def _source_of(path: str) -> str | None:
    """The frozen copy of a source file. From now on tracebacks and `inspect` show its lines too."""
    if (frozen_copy := _frozen.file(path)) is not None:
        linecache.cache[path] = (0, None, linecache.getlines(frozen_copy), path)
    return frozen_copy


def _renamed(code: CodeType, filename: str) -> CodeType:
    inner = (_renamed(each, filename) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(inner))


def _replace_in_os(original: Callable[..., Any], function: Callable[..., Any]) -> None:
    replacement = functools.update_wrapper(
        functools.partial(function), original
    )  # as a builtin, it is no method
    setattr(os, original.__name__, replacement)
    for features in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if original in features:
            features.add(replacement)
    # pathlib keeps it in a class of its own, in Python 3.10 and 3.13.
    for module in filter(None, map(sys.modules.get, ("pathlib", "glob"))):
        for owner in (each for each in vars(module).values() if isinstance(each, type)):
            if original.__name__ in vars(owner) and getattr(owner, original.__name__) is original:
                setattr(owner, original.__name__, staticmethod(replacement))


def _list_as_submitted(path: Any = None) -> list[Any]:
    new, gone = _frozen.changes("." if path is None else path)
    if not gone:
        return [name for name in _listdir(path) if name not in new]
    _show_removed_files()
    return [
        *(name for name in (_listdir(path) if os.access(path or ".", os.F_OK) else []) if name not in new),
        *gone,
    ]


def _scan_as_submitted(path: Any = None) -> Any:
    folder = "." if path is None else path
    new, gone = _frozen.changes(folder)
    if not (new or gone):
        return _scandir(path)
    _show_removed_files()
    present = (
        [each for each in _scandir(folder) if each.name not in new] if os.access(folder, os.F_OK) else []
    )
    copies = (each for each in _scandir(_frozen.folder(folder)) if each.name in gone)
    return _Scan([*present, *(_RemovedEntry(each, os.path.join(folder, each.name)) for each in copies)])


@functools.cache
def _show_removed_files() -> None:
    """Have `isfile` and its like say yes to a module that was there at submission. Few runs need this."""
    _replace_in_os(_stat, _stat_as_submitted)


def _stat_as_submitted(path: Any, **options: Any) -> os.stat_result:
    try:
        return _stat(path, **options)
    except FileNotFoundError:
        folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        frozen_copy = None if options.get("dir_fd") else _frozen.folder(folder)
        if frozen_copy is None or name not in modules_in(frozen_copy):
            raise
        return _stat(f"{frozen_copy}/{name}")


class _Scan(contextlib.AbstractContextManager["_Scan"]):
    """What `os.scandir` returns, over a list."""

    def __init__(self, entries: list[object]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter([])

    __exit__ = close


class _RemovedEntry:
    """The `os.DirEntry` of a file's copy, with the path that the file had."""

    def __init__(self, entry: "os.DirEntry[str]", path: str) -> None:
        self._entry, self.path = entry, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path
