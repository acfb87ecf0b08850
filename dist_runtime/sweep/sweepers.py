"""What the sweeper will do with the results, as far as its config tells."""

import os
import socket
import time

from hydra._internal.callbacks import Callbacks
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from hydra.utils import get_class
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf

from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.search import SweeperEnd
from dist_runtime.system import files

_PRINTING_FAILURES = (
    f"{BasicSweeper.__module__}.{BasicSweeper.__name__}",
    "hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper",
)


def needs_results(sweeper: DictConfig) -> bool:
    """Whether the sweeper waits to choose runs by the results of others, unlike the basic one and ours."""
    # By name: Hydra 1.3's scanner executes plugin modules twice.
    names = {kind.__name__ for kind in get_class(sweeper._target_).__mro__}
    return names.isdisjoint([BasicSweeper.__name__, "DistSearchSweeper"])


def only_prints_failures(sweeper: DictConfig) -> bool:
    """Whether under `@hydra.main` a failed run's exception would be printed, and seen by no code."""
    return sweeper._target_ in _PRINTING_FAILURES and os.environ.get("HYDRA_FULL_ERROR") != "1"


def count_runs(hydra: DictConfig, loader: ConfigLoader) -> int | None:
    """How many runs the sweeper will ask for in all, if that is known."""
    if needs_results(sweeper := hydra.sweeper):
        n_trials = sweeper.get("n_trials")
        return n_trials if isinstance(n_trials, int) else None
    params = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    given = map(str, OmegaConf.to_container(hydra.overrides.task, resolve=False) or [])
    parsed = OverridesParser.create(loader).parse_overrides([*params, *given])
    return len(BasicSweeper.split_arguments(parsed, None)[0])


def note_its_end(record: SweepRecord, runs: int | None, callbacks: Callbacks) -> None:
    """Put on record that the sweeper lives in this process, and later that it has got to its end."""
    end = SweeperEnd(socket.gethostname(), os.getpid(), time.time(), runs)

    class NotesTheEnd(Callback):
        def on_multirun_end(self, config: DictConfig, **_: object) -> None:
            files.write(record.sweeper_file, replace(end, has_ended=True))

    files.write(record.sweeper_file, end)
    callbacks.callbacks.append(NotesTheEnd())


def why_it_stops(sweeper: DictConfig, failed: int, launched: int) -> str:
    """A warning, if these failures make the sweeper drop the runs that it has not handed us yet."""
    if failed and not needs_results(sweeper) and launched == sweeper.get("max_batch_size"):
        return (
            "Hydra's sweeper stops at a batch with a failed run, so any later batches are not submitted. "
            "Leave out hydra.sweeper.max_batch_size: array_parallelism bounds how many runs go at once."
        )
    if needs_results(sweeper) and failed / launched > sweeper.get("max_failure_rate", 1):
        return "The sweeper stops here. To go on past failed trials, raise hydra.sweeper.max_failure_rate."
    return ""


def cost_of_leaving(sweeper: DictConfig) -> str:
    """A warning if some runs would never be submitted once this process has ended."""
    if needs_results(sweeper) or sweeper.get("max_batch_size"):
        return (
            "The sweeper ends with this process, so the runs that it has not handed over are never submitted."
        )
    return ""
