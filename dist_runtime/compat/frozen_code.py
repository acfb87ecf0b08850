"""Taking code and configs from the sweep's copy, and noticing where a rank gets past it.

Only their content comes from there. `__file__` and the working folder stay as they were, so data, compiled
extensions and outputs are found as under `python app.py`.
"""

import contextlib
import importlib.util
import multiprocessing.spawn
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dist_runtime.compat import guards, internals
from dist_runtime.compat.frozen_site import dist_runtime_freezing as freezing
from dist_runtime.errors import StartupError
from dist_runtime.record.plan import Code

_CODE = (".py", ".yaml", ".yml", ".toml", ".sh", ".c", ".cpp", ".cu", ".h")
_ONLY_LOOKING = ("numba.core.caching", "zipimport")  # for a cache's key, and whether a script is an archive

_active: freezing.Frozen | None = None
_config_sources: dict[tuple[str, str], tuple[str, str]] = {}  # by provider and copy, the schema and the path


@dataclass(frozen=True)
class _ForSpawnedWorker:
    """Freezes a spawned worker as it is unpickled, in case its flags or `env_set` hide our `PYTHONPATH`."""

    code: Code

    def __reduce__(self) -> tuple[object, ...]:
        return import_from, (self.code,)


def import_from(code: Code) -> None:
    """Have this process and its children read the app's modules from the frozen copy, if there is one."""
    global _active
    if code.copy is None or _active is not None or "dist_runtime_freezing" in sys.modules:
        return
    if not os.path.isdir(code.copy):
        raise StartupError(
            f"The sweep's copy of the code, {code.copy}, is gone. Use `dist-sweep resume --new-code`."
        )
    guards.check(internals.GET_CODE, internals.FIND_SPEC, internals.OPEN_CODE, internals.SPAWN_DATA)
    _active = freezing.freeze(code.copy, code.roots)
    prepare, extra = multiprocessing.spawn.get_preparation_data, {"frozen": _ForSpawnedWorker(code)}
    multiprocessing.spawn.get_preparation_data = lambda name: {**prepare(name), **extra}


def warn_of_edits(warn: Callable[[str], None]) -> None:
    """Call `warn` when this process opens, imports or starts code that has changed since submission."""
    if (frozen := _active) is None:
        return
    watcher = _Watcher(frozen, warn)
    checks: dict[str, Callable[..., None]] = {
        "open": watcher.opens,
        "os.rename": watcher.renames,
        "exec": watcher.imports,
        "subprocess.Popen": watcher.starts,
    }

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in checks:
            with contextlib.suppress(OSError, ValueError):  # for the app's own call to raise
                checks[event](*arguments)

    sys.addaudithook(hook)


class _Watcher:
    """Takes Python's audit events."""

    def __init__(self, frozen: freezing.Frozen, warn: Callable[[str], None]) -> None:
        self._frozen, self._warn = frozen, warn
        self._submitted_at = os.stat(frozen.copy).st_mtime
        with contextlib.suppress(FileNotFoundError):
            self._submitted_at = os.stat(f"{frozen.copy}/{freezing.LEFT_OUT}").st_mtime
        self._comparing: set[str] = set()

    def opens(self, path: Any, _mode: object, flags: int) -> None:
        if isinstance(path, int) or not (name := os.fsdecode(path)).endswith(_CODE):
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self._frozen.note_written(name)
        elif sys._getframe(2).f_globals.get("__name__") not in _ONLY_LOOKING:
            self._compare(name, "opened")

    def renames(self, _source: object, target: Any, *_folders: int) -> None:
        if (name := os.fsdecode(target)).endswith(_CODE):
            self._frozen.note_written(name)

    def imports(self, code: Any) -> None:
        path = getattr(code, "co_filename", "")
        is_left_out = (
            path.endswith(".py")
            and self._frozen.folder(os.path.dirname(path))
            and not self._frozen.file(path)
        )
        if is_left_out and os.stat(path).st_mtime > self._submitted_at and not self._is_own(path):
            self._warn(
                f"The run has imported {path}, which is not in the frozen copy and has changed since "
                "submission. To have it frozen, take it out of .gitignore."
            )

    def starts(self, _program: object, words: Any, folder: Any, environment: Any) -> None:
        is_frozen = freezing.reaches_children(os.environ if environment is None else environment)
        for word in (part for each in words for part in os.fsdecode(each).split()):
            if word.endswith(_CODE) and not (is_frozen and word.endswith(".py")):
                self._compare(os.path.join(os.fsdecode(folder or ""), word), "started a program with")

    def _compare(self, path: str, deed: str) -> None:
        if path in self._comparing or self._is_own(path):  # comparing opens it too
            return
        self._comparing.add(path)
        try:
            is_edited = self._frozen.is_edited(path)
        finally:
            self._comparing.discard(path)
        if is_edited:
            self._warn(
                f"The run has {deed} {os.path.abspath(path)}, which has changed since submission. Only what "
                "is imported or composed comes from the frozen copy, so leave that file alone while the "
                "sweep runs."
            )

    def _is_own(self, path: str) -> bool:
        return os.path.realpath(path) in self._frozen.written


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
        original = (from_package if is_package else from_folder)(provider, path)
        place = folder_of_package(original.path) if is_package else original.path
        if frozen_copy := place and frozen.folder(place):
            _config_sources[provider, frozen_copy] = original.scheme(), original.path
            return from_folder(provider, frozen_copy)
        return original

    kinds.update(file=source, pkg=source)


def name_original_sources(config_sources: Any) -> None:
    """Have `hydra.runtime.config_sources` name the app's folders, from which paths to data are often made."""
    for source in config_sources:
        if original := _config_sources.get((source.provider, source.path)):
            source.schema, source.path = original


def folder_of_package(name: str) -> str | None:
    """The folder of an importable package, or None."""
    try:
        spec = importlib.util.find_spec(name.replace("/", "."))
    except (ImportError, ValueError):
        return None
    return next(iter(spec.submodule_search_locations or []), None) if spec else None
