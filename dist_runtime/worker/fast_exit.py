"""A forked rank's exit, without taking apart what the fork server imported.

Freeing torch object by object, in Python and then in C++, copies every page that the rank shares with the
fork server: half a second of CPU per rank, while a notice runs out. The app's threads are still joined, its
exit handlers run, and its objects are finalized, except perhaps the globals of a preloaded module.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import site
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

_BUFFERED = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}

# What comes with torch, Hydra and us.
_own_modules: dict[str, ModuleType] = {}
_own_libraries: set[str] = set()


def note_what_is_loaded() -> None:
    """Call it in the fork server, before it imports any module of the app's."""
    _own_modules.update({name: module for name, module in sys.modules.items() if name != "__main__"})
    _own_libraries.update(_native_libraries())


def note_installed_libraries() -> None:
    """Call it after the app's preloads, so that installed packages' native libraries count as torch's."""
    folders = tuple(f"{os.path.realpath(each)}/" for each in site.getsitepackages())
    _own_libraries.update(path for path in _native_libraries() if path.startswith(folders))


def leave_libraries_standing() -> None:
    """Have this process exit without clearing the modules that were noted."""
    # atexit lets go of its arguments after the last handler, and any of those may still need torch.
    atexit.register(id, _AfterAllHandlers())


def _native_libraries() -> set[str]:
    """The shared libraries that this process has loaded, besides Python's own extension modules."""
    with open("/proc/self/maps", errors="replace") as regions:
        paths = {line[line.find("/") : -1] for line in regions if " r-xp " in line and ".so" in line}
    return {path for path in paths if "/lib-dynload/" not in path}


class QuickEnd:
    """Ends the process once its modules are finalized, if all that is left concerns only what was noted.

    What is left is the interpreter's own memory, and C's exit handlers. Create it before the app runs.

    Attributes:
        status: The exit status, once it is known.
    """

    def __init__(self) -> None:
        self.status: int | None = None
        self._has_used_ctypes = False
        wrapt.wrap_function_wrapper(ctypes.CDLL, "__init__", self._note_ctypes)
        atexit.register(self._decide)

    def _note_ctypes(self, open_library: Callable[..., None], _: object, args: Any, kwargs: Any) -> None:
        self._has_used_ctypes = True
        open_library(*args, **kwargs)

    def _decide(self) -> None:
        # A profiler or a sanitizer writes its report in an exit handler.
        may_have_handlers = (
            self._has_used_ctypes or "LD_PRELOAD" in os.environ or _native_libraries() - _own_libraries
        )
        is_interrupted = self.status == os.EX_TEMPFAIL  # it has saved, and could be killed anyway
        if self.status is not None and (is_interrupted or not may_have_handlers):
            vars(sys)["dist_runtime_exit"] = _AfterAllModules(self.status)


class _AfterAllModules:
    """Exits when it is freed. The interpreter clears `sys`, which holds it, after all other modules."""

    def __init__(self, status: int) -> None:
        self._status = status
        self._streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream is not None]
        self._flush_c_streams = ctypes.CDLL(None).fflush

    def __del__(self) -> None:
        gc.collect()  # the app's objects that are in cycles
        for stream in self._streams:
            with contextlib.suppress(Exception):  # it may be closed
                stream.flush()
        self._flush_c_streams(None)
        os._exit(self._status)


class _AfterAllHandlers:
    def __init__(self) -> None:
        self._pid = os.getpid()

    def __del__(self) -> None:
        if os.getpid() != self._pid:  # from Python 3.12, a multiprocessing child clears atexit as it starts
            return
        for file in (each for each in gc.get_objects() if type(each) in _BUFFERED):
            with contextlib.suppress(Exception):  # one that only those libraries refer to is never closed
                file.flush()
        # The interpreter clears only the modules that it finds here.
        names = [name for name, module in _own_modules.items() if sys.modules.get(name, ...) is module]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name) for name in names]))
