"""From a bare interpreter to the user's task function.

Nothing of a `@hydra.main` app is pickled. The rank runs the user's command again as `__main__`, so
locks, flags, resolvers and classes come into being as they do under `python app.py`, and steps in
where Hydra would start the sweep.
"""

import os
import pickle
import pkgutil
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from dist_runtime.compat import guards, internals
from dist_runtime.errors import StartupError
from dist_runtime.protocol.rank_messages import Assignment
from dist_runtime.record.plan import Pickled, Replay
from dist_runtime.system import files

Task = Callable[[Any], Any]

_OURS = ("__main__", "dist_runtime")


def function_name(function: object) -> str:
    """What tells a script's task functions apart, in any process."""
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def reach_task(assignment: Assignment, run: Callable[[Task], NoReturn]) -> NoReturn:
    """Get to the app's task function, by replaying its command or from its pickle, and pass it to `run`."""
    app = assignment.sweep.app
    if isinstance(app, Pickled):
        _unpickle(app, files.read_bytes(assignment.record.function_file), run)
    _replay(app, run)


def _replay(app: Replay, run: Callable[[Task], NoReturn]) -> NoReturn:
    calls_to_skip = app.earlier_calls

    def step_in(*, task_function: Task, **_: object) -> None:
        nonlocal calls_to_skip
        if function_name(task_function) == app.function:
            if calls_to_skip == 0:
                run(task_function)
            calls_to_skip -= 1

    guards.wrap_on_import(internals.RUN_HYDRA, lambda _run, _instance, _args, given: step_in(**given))
    os.chdir(app.start_dir)
    sys.argv = [app.target, *app.arguments]
    _let_siblings_win(app.import_root if app.kind == "script" else app.start_dir)
    if app.kind == "script":
        sys.path.insert(0, app.import_root)
        runpy.run_path(app.target, run_name="__main__")
    else:
        sys.path[:] = dict.fromkeys([app.start_dir, *sys.path, app.import_root])
        runpy.run_module(app.target, run_name="__main__", alter_sys=True)
    raise StartupError(
        f"{app.target} ended without calling {app.function}(). Every rank runs the program again from "
        "the top, so it must reach the same @hydra.main call in the job as it did at submission."
    )


def _let_siblings_win(folder: str) -> None:
    """Unload the preloaded modules that a file beside the script, such as `statistics.py`, would hide."""
    for sibling in pkgutil.iter_modules([folder]):
        loaded = getattr(sys.modules.get(sibling.name), "__file__", None)
        if loaded and sibling.name not in _OURS and not Path(loaded).is_relative_to(folder):
            for name in [name for name in sys.modules if name.partition(".")[0] == sibling.name]:
                del sys.modules[name]


def _unpickle(app: Pickled, data: bytes, run: Callable[[Task], NoReturn]) -> NoReturn:
    from hydra.core.singleton import Singleton

    from dist_runtime.compat import hydra_versions

    sys.path[:] = dict.fromkeys([*app.import_path, *sys.path])
    task, singletons, whitelist = pickle.loads(data)
    Singleton.set_state(singletons)
    with hydra_versions.whitelisting(whitelist):
        run(task)
