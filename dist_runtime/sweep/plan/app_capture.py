"""How a rank will get to the task function: by running this command again, or from a pickle."""

import hashlib
import inspect
import io
import marshal
import os
import sys
from collections import Counter
from pathlib import Path
from types import CodeType
from typing import Any

import cloudpickle
from hydra.core.singleton import Singleton
from omegaconf import DictConfig, OmegaConf

from dist_runtime.compat import hydra_versions
from dist_runtime.compat.hydra_main import Task, function_name
from dist_runtime.errors import UsageError
from dist_runtime.protocol.rank_messages import COMMAND_VARIABLE
from dist_runtime.record.plan import Pickled, Replay

# Programs that call an app in their own process. To run them again would not run just the app.
_HOSTS = {"_pytest", "unittest", "IPython"}

_sweeps_so_far: Counter[str] = Counter()


def capture_app(task: Task) -> Replay | Pickled:
    """Work out how ranks will reach the task function.

    Call once per sweep, from below the user's call into Hydra.
    """
    replay = _as_replay(function_name(task))
    if replay is None:
        installed = (sys.prefix, sys.base_prefix)
        folders = [os.path.abspath(entry) for entry in sys.path]
        return Pickled([entry for entry in folders if not any(map(Path(entry).is_relative_to, installed))])
    _sweeps_so_far[replay.function] += 1
    return replay


def fingerprint(task: Task, config: DictConfig) -> str:
    """What tells this command from others. Refuses one that a rank of the same command has caused."""
    command = [function_name(task), OmegaConf.to_container(config.hydra.overrides)]
    digest = hashlib.sha256(ascii(command).encode()).hexdigest()
    if os.environ.get(COMMAND_VARIABLE) == digest:
        raise UsageError(
            "A process started by one of this sweep's ranks ran the script again, and would have submitted "
            'the sweep again. Put the call to your main function under `if __name__ == "__main__":`.'
        )
    return digest


def pickle_task(task: Task) -> bytes:
    """The task function and Hydra's state, as a pickle."""
    buffer = io.BytesIO()
    pickler: Any = cloudpickle.Pickler(buffer)
    # cloudpickle would blank the file name of the code that it carries, and with it a traceback's lines.
    reduce = pickler.reducer_override
    pickler.reducer_override = lambda value: (
        (marshal.loads, (marshal.dumps(value),)) if isinstance(value, CodeType) else reduce(value)
    )
    try:
        pickler.dump((task, Singleton.get_state(), hydra_versions.active_whitelist()))
        return buffer.getvalue()
    except Exception as error:
        raise UsageError(
            f"{function_name(task)} is not started by @hydra.main from a file, so it must be pickled, and "
            f"that failed: {error}. Move the function into an importable module, or use @hydra.main."
        ) from None


def _as_replay(function: str) -> Replay | None:
    callers = _calling_modules()
    main = sys.modules["__main__"]
    file, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    if "hydra.main" not in callers or _HOSTS & {name.partition(".")[0] for name in callers}:
        return None
    if file is None or not os.path.isfile(file):
        return None
    earlier = _sweeps_so_far[function]
    if spec is not None and spec.name != "__main__":
        root = Path(file).absolute().parents[spec.name.count(".")]
        _, arguments = _as_typed(spec.name.removesuffix(".__main__"), spec.name)
        return Replay("module", spec.name, arguments, os.getcwd(), str(root), function, earlier)
    typed, arguments = _as_typed(os.path.basename(file))
    # Python joined the typed path to the folder that it started in, before the script could leave it.
    start_dir = file.removesuffix(f"/{typed}") if typed and file.endswith(f"/{typed}") else os.getcwd()
    root = Path(file).resolve().parent
    return Replay("script", os.path.abspath(file), arguments, start_dir or "/", str(root), function, earlier)


def _calling_modules() -> set[str]:
    names, frame = set(), inspect.currentframe()
    while frame is not None:
        names.add(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return names


def _as_typed(*names: str) -> tuple[str | None, list[str]]:
    """The program and its arguments, from before the script edited `sys.argv`."""
    for position, word in enumerate(sys.orig_argv[1:], start=1):
        if os.path.basename(word).removeprefix("-m") in names:
            return word, sys.orig_argv[position + 1 :]
    return None, sys.argv[1:]
