"""What the sweeper will do with the results, as far as its config tells."""

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.utils import get_class
from omegaconf import DictConfig


def needs_results(sweeper: DictConfig) -> bool:
    """Whether the sweeper chooses runs by the results of earlier ones, as any but Hydra's basic one may."""
    # By name: Hydra 1.3's scanner executes plugin modules twice.
    return BasicSweeper.__name__ not in (kind.__name__ for kind in get_class(sweeper._target_).__mro__)


def why_it_stops(sweeper: DictConfig, failed: int, launched: int) -> str:
    """A warning, if these failures make the sweeper drop the runs that it has not handed us yet."""
    if failed and not needs_results(sweeper) and launched == sweeper.get("max_batch_size"):
        return (
            "Hydra's sweeper stops at a batch with a failed run, so later batches are not submitted. "
            "Leave out hydra.sweeper.max_batch_size: array_parallelism bounds how many runs go at once."
        )
    if failed / launched > sweeper.get("max_failure_rate", 1):
        return "The sweeper stops here. To go on past failed trials, raise hydra.sweeper.max_failure_rate."
    return ""


def cost_of_leaving(sweeper: DictConfig) -> str:
    """A warning if some runs would never be submitted once this process has ended."""
    if needs_results(sweeper) or sweeper.get("max_batch_size"):
        return (
            "The sweeper ends with this process, so the runs that it has not handed over are never submitted."
        )
    return ""
