"""What Hydra's callbacks leave behind for a job: their own attributes, and the resolvers that they register.

The stock launcher pickles both into each task. Our ranks make their callbacks anew, and only rank 0 runs
them, so we carry over each attribute and each resolver that pickles.
"""

import contextlib
import importlib
import logging
import math
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer

from dist_runtime.protocol.rank_messages import Assignment
from dist_runtime.record import results
from dist_runtime.system import backoff, files

log = logging.getLogger(__name__)

_RESOLVER = re.compile(r"\$\{\s*([\w.-]+)\s*:")


def capture(callbacks: Callbacks) -> bytes | None:
    """The callbacks' attributes and the resolvers, after `on_multirun_start`. None without callbacks."""
    if not callbacks.callbacks:
        return None
    attributes = {
        (position, type(each).__qualname__): _pickle_each(getattr(each, "__dict__", {}))
        for position, each in enumerate(callbacks.callbacks)
    }
    return pickle.dumps((attributes, _pickle_each(BaseContainer._resolvers)))


def for_rank(config: DictConfig, assignment: Assignment) -> Callbacks:
    """The callbacks that this rank runs, with what they had at submission."""
    configured = OmegaConf.select(config, "hydra.callbacks") or {}
    callbacks = Callbacks(config if assignment.rank == 0 else None)
    if not configured:
        return callbacks
    for each in configured.values() if assignment.rank else ():
        if each is not None and isinstance(each.get("_target_"), str):
            # Its module may register a resolver, and would fail to once we have carried that over.
            with contextlib.suppress(ImportError, ValueError):  # for rank 0 to report
                importlib.import_module(each._target_.rpartition(".")[0])
    with contextlib.suppress(FileNotFoundError):  # a sweep of an earlier release has none
        _apply(callbacks, files.read_bytes(assignment.record.callbacks_file))
    from_rank_0 = assignment.record.run(assignment.run.index).resolvers_file(assignment.attempt)
    if assignment.rank == 0 and assignment.layout.world_size > 1:
        callbacks.callbacks.append(_ResolverPublisher(from_rank_0))
    elif assignment.rank and _lacks_a_resolver(config):
        _add_resolvers(pickle.loads(_await_file(from_rank_0)))
    return callbacks


class _ResolverPublisher(Callback):
    """The last of rank 0's callbacks. It passes on the resolvers that the others register as a job starts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        files.write_bytes(self._path, pickle.dumps(_pickle_each(BaseContainer._resolvers)))


def _apply(callbacks: Callbacks, captured: bytes) -> None:
    attributes, resolvers = pickle.loads(captured)
    for position, callback in enumerate(callbacks.callbacks):
        for name, value in _unpickle_each(
            attributes.get((position, type(callback).__qualname__), {})
        ).items():
            vars(callback)[name] = value
    _add_resolvers(resolvers)


def _add_resolvers(pickled: Mapping[str, bytes]) -> None:
    lacking = {name: data for name, data in pickled.items() if not OmegaConf.has_resolver(name)}
    BaseContainer._resolvers.update(_unpickle_each(lacking))


def _lacks_a_resolver(config: DictConfig) -> bool:
    return not all(map(OmegaConf.has_resolver, _RESOLVER.findall(repr(OmegaConf.to_container(config)))))


def _await_file(path: Path) -> bytes:
    # Without a limit, since this rank is ended if rank 0 fails first.
    for _ in backoff.tries(math.inf):
        with contextlib.suppress(FileNotFoundError):
            return files.read_bytes(path)
    raise AssertionError


def _pickle_each(values: Mapping[str, object]) -> dict[str, bytes]:
    pickled = {}
    for name, value in values.items():
        with contextlib.suppress(Exception):  # such as a lock, of which the rank has its own
            pickled[name] = results.pickled(value)
    return pickled


def _unpickle_each(pickled: Mapping[str, bytes]) -> dict[str, Any]:
    values = {}
    for name, data in pickled.items():
        try:
            values[name] = pickle.loads(data)
        except Exception as error:
            log.warning(
                "%s was set on the login node for Hydra's callbacks, and does not load here: %r", name, error
            )
    return values
