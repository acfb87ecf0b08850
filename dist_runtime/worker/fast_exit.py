"""A forked rank's exit, without taking apart what the fork server imported.

Freeing torch object by object, in Python and then in C++, copies every page that the rank shares with the
fork server: half a second of CPU per rank, while a notice runs out. The app's threads are still joined, its
exit handlers run, and its objects are finalized.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
from collections.abc import Callable
from typing import Any

import wrapt

_LEFT_STANDING = {"torch", "torchgen", "sympy", "mpmath", "numpy", "networkx"}
_BUFFERED = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}

own_libraries: set[str] = set()  # those that come with torch and with us, as the fork server has noted


def leave_libraries_standing() -> None:
    """Have this process exit without clearing the modules of torch and NumPy."""
    # atexit lets go of its arguments after the last handler, and any of those may still need torch.
    atexit.register(id, _AfterAllHandlers())


def native_libraries() -> set[str]:
    """The shared libraries that this process has loaded, besides Python's own extension modules."""
    with open("/proc/self/maps", errors="replace") as regions:
        paths = {line[line.find("/") : -1] for line in regions if " r-xp " in line and ".so" in line}
    return {path for path in paths if "/lib-dynload/" not in path}


def skip_c_handlers_if_only_torchs() -> None:
    """Have this process skip C's exit handlers if the app has neither loaded a library nor used ctypes."""
    opened = []

    def note(open_library: Callable[..., None], library: object, args: Any, kwargs: Any) -> None:
        opened.append(library)
        open_library(*args, **kwargs)

    def at_exit() -> None:
        if not opened and native_libraries() <= own_libraries:
            skip_c_handlers()

    if "LD_PRELOAD" not in os.environ:  # a profiler or a sanitizer writes its report in such a handler
        wrapt.wrap_function_wrapper(ctypes.CDLL, "__init__", note)
        atexit.register(at_exit)


def skip_c_handlers() -> None:
    """Have this process skip C's exit handlers, most of which take torch's operators apart.

    They run from the latest to the earliest, so one that is `_exit` cuts off all before it.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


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
        names = [name for name in list(sys.modules) if name.partition(".")[0] in _LEFT_STANDING]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name) for name in names]))
