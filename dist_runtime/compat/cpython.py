"""What we need of CPython that has no public way."""

import multiprocessing
import subprocess
import weakref

from dist_runtime.compat import guards, internals


def interpreter_flags() -> list[str]:
    """`-O`, `-W` and the like, as multiprocessing passes them to its workers."""
    guards.check(internals.INTERPRETER_FLAGS)
    return list(vars(subprocess)["_args_from_interpreter_flags"]())


def set_multiprocessings_folder(path: str) -> None:
    """Have multiprocessing keep its sockets in this folder.

    It removes its own folder of sockets only at a clean exit, and each loader worker would make one.
    """
    if guards.check(internals.PROCESS_CONFIG):
        vars(multiprocessing.current_process())["_config"]["tempdir"] = path


def skip_finalizers_at_exit(module: str) -> None:
    """Keep the `weakref.finalize` callbacks that this module defines from running as Python exits."""
    if guards.check(internals.FINALIZERS):
        for finalizer, details in vars(weakref.finalize)["_registry"].items():
            if getattr(details.func, "__module__", None) == module:
                finalizer.atexit = False
