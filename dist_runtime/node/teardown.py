"""A forked rank's exit, without taking apart what the template imported.

Freeing torch object by object, in Python and then in C++, copies every page that the rank shares with the
template: half a second of CPU per rank, while a notice runs out. All that is the app's own still happens:
its threads are joined, its exit handlers in Python and in C run, and its objects are finalized.
"""

import contextlib
import ctypes
import gc
import io
import sys
import weakref

_LEFT_STANDING = {"torch", "torchgen", "sympy", "mpmath", "numpy", "networkx"}
_BUFFERED = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}


def drop_torchs_finalizers() -> None:
    """They take its operators out of the dispatcher, one by one."""
    for finalizer, details in vars(weakref.finalize)["_registry"].items():
        if getattr(details.func, "__module__", None) == "torch.library":
            finalizer.atexit = False


def skip_earlier_c_handlers() -> None:
    """They run from the latest to the earliest, so one that is `_exit` cuts off all before it."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def leave_libraries_standing() -> None:
    """As the last of Python's exit handlers. The interpreter clears only the modules that it then finds."""
    for file in (each for each in gc.get_objects() if type(each) in _BUFFERED):
        with contextlib.suppress(Exception):  # one that only those libraries refer to would never be closed
            file.flush()
    names = [name for name in list(sys.modules) if name.partition(".")[0] in _LEFT_STANDING]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name) for name in names]))
