"""From what the user wrote under `hydra.sweeper` and on the command line to a search, or a refusal."""

import importlib.util
import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from hydra.core.override_parser.types import Glob, Override, Quote, QuotedString, Transformer

from dist_runtime.errors import UsageError
from dist_runtime.record.search import Dimension, Direction, EarlyStopping, Search
from dist_runtime.search import space, tpe
from dist_runtime.search.trials import Trial
from dist_runtime.sweep import overrides
from dist_runtime.system.words import did_you_mean

MAX_TRIALS = 100_000

_MOST_CHOICES = 10_000
_SAMPLERS = {"TPESampler": "tpe", "RandomSampler": "random", "GridSampler": "grid"}
# Keys of Hydra's Optuna sweeper that change nothing here.
_IGNORED = ("_target_", "_recursive_", "study_name", "max_failure_rate")


class _Stopping(msgspec.Struct, forbid_unknown_fields=True):
    min_steps: int | None = None
    reduction_factor: float = 3


class _Keys(msgspec.Struct):
    params: dict[str, Any] | None = None
    n_trials: int = 20
    n_jobs: int = 2
    direction: Direction = "minimize"
    metric: str | None = None
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    seed: int | None = None
    early_stopping: _Stopping | None = None


@dataclass(frozen=True)
class Asked:
    """A search, how many trials it has, and the overrides that they all share."""

    search: Search
    n_trials: int
    fixed: list[str]
    has_seed: bool  # the user has set it


def parse_search(given: Mapping[str, Any], arguments: Sequence[str], runs_at_once: object = 1) -> Asked:
    """Check the sweeper's keys, with the command's overrides. Raises UsageError."""
    if given.get("n_jobs") is None and str(runs_at_once).isdecimal():
        given = {**given, "n_jobs": max(_Keys().n_jobs, int(str(runs_at_once)))}
    keys, options = _parse_keys(given)
    texts = [*(f"{key}={_as_text(value)}" for key, value in (keys.params or {}).items()), *arguments]
    parsed = {each.get_key_element().lstrip("+~"): each for each in map(overrides.parse, texts)}.values()
    dimensions = [_dimension(each, keys.sampler == "grid") for each in parsed if each.is_sweep_override()]
    if not dimensions:
        raise UsageError(
            "There is nothing to search. Give a range such as 'lr=tag(log,interval(1e-5,1e-1))' or "
            "'width=choice(128,256)', on the command line or in hydra.sweeper.params."
        )
    seed = secrets.randbits(31) if keys.seed is None else keys.seed
    search = Search(
        dimensions,
        keys.n_jobs,
        keys.direction,
        keys.metric,
        keys.sampler,
        options,
        seed,
        _early_stopping(keys),
    )
    _check_sampler(search)
    return Asked(
        search,
        min(keys.n_trials, space.grid_size(dimensions)) if keys.sampler == "grid" else keys.n_trials,
        [str(each.input_line) for each in parsed if not each.is_sweep_override()],
        has_seed=keys.seed is not None,
    )


def _parse_keys(given: Mapping[str, Any]) -> tuple[_Keys, dict[str, Any]]:
    keys = {key: value for key, value in given.items() if key not in _IGNORED and value is not None}
    for key in keys.keys() - set(_Keys.__struct_fields__):
        if key == "storage":
            raise UsageError(
                "dist_search keeps its trials in the sweep folder. Set hydra.sweeper.storage=null."
            )
        guess = did_you_mean(key, _Keys.__struct_fields__)
        raise UsageError(
            f"hydra.sweeper.{key} is no key of dist_search. {guess}Its keys are: "
            f"{', '.join(_Keys.__struct_fields__)}."
        )
    options: dict[str, Any] = {}
    if isinstance(keys.get("sampler"), dict):  # as Hydra's Optuna sweeper has it
        options = {
            key: value for key, value in keys["sampler"].items() if value is not None and key != "_partial_"
        }
        name = str(options.pop("_target_", "TPESampler")).rpartition(".")[2]
        keys = {"seed": options.pop("seed", None), **keys, "sampler": _SAMPLERS.get(name, name)}
    try:
        parsed = msgspec.convert(keys, _Keys, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{str(error).replace('$.', 'hydra.sweeper.')}. The sampler is tpe, random or grid, the "
            "direction one of minimize and maximize, and the counts are whole numbers."
        ) from None
    for key in ("n_trials", "n_jobs"):
        if not 1 <= getattr(parsed, key) <= MAX_TRIALS:
            raise UsageError(
                f"hydra.sweeper.{key}={getattr(parsed, key)} cannot be. Set it to 1 to {MAX_TRIALS:,}."
            )
    return parsed, options if parsed.sampler == "tpe" else {}


def _early_stopping(keys: _Keys) -> EarlyStopping | None:
    asked = keys.early_stopping or _Stopping()
    if asked.min_steps is None:
        return None
    if keys.metric is None:
        raise UsageError(
            "Early stopping compares trials as they train, so it cannot go by their return values. Set "
            "hydra.sweeper.metric to a name that the app gives to log_metrics."
        )
    if asked.min_steps < 1 or not 1.1 <= asked.reduction_factor <= 1000:
        raise UsageError(
            "Set hydra.sweeper.early_stopping.min_steps to 1 or more, and its reduction_factor to 1.1 to "
            "1000."
        )
    return EarlyStopping(asked.min_steps, asked.reduction_factor)


def _as_text(value: object) -> str:
    """A value of `params`. YAML has made a list, a bool or a null of some."""
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    return "null" if value is None else str(value)


def _dimension(override: Override, is_grid: bool) -> Dimension:
    key, line = override.get_key_element(), str(override.input_line)
    sweep: Any = override.value()
    tags: set[str] = getattr(sweep, "tags", set())  # a glob has none
    if unknown := tags - ({"log"} if override.is_interval_sweep() else set()):
        raise UsageError(
            f"The tag {min(unknown)} in {line} would do nothing. A search knows only log, on an interval: "
            "tag(log,interval(1e-5,1e-1)) or, for whole numbers, tag(log,int(interval(1,1000)))."
        )
    if override.is_interval_sweep():
        return _interval(key, line, sweep, is_grid)
    if override.is_range_sweep() and not sweep.shuffle:
        return _steps(key, line, sweep, is_grid)
    if override.is_range_sweep() and abs(sweep.stop - sweep.start) > _MOST_CHOICES * abs(sweep.step):
        raise UsageError(f"{line} has more than {_MOST_CHOICES:,} choices. Leave out shuffle().")
    if isinstance(sweep, Glob):
        raise UsageError(f"A search cannot take {line}. Name the values in a choice().")
    choices = list(map(_choice, override.sweep_iterator()))
    if not choices:
        raise UsageError(f"{line} has no values.")
    return Dimension(key, "choice", 0, len(choices) - 1, choices=choices)


def _choice(value: Any) -> tuple[str, Any]:
    """A value as an override has it, and as the app gets it."""
    text = str(Transformer.encode(value))
    if isinstance(value, str) and ("," in text or overrides.as_values([f"key={text}"])["key"] != value):
        text = QuotedString(value, Quote.single).with_quotes()  # choice() has taken its quotes off
    return text, overrides.plain(value)


def _interval(key: str, line: str, sweep: Any, is_grid: bool) -> Dimension:
    low, high, is_log = sweep.start, sweep.end, "log" in sweep.tags
    is_int = isinstance(low, int) and isinstance(high, int)
    if not (math.isfinite(high - low) and low < high) or (is_log and low <= 0):
        raise UsageError(f"{line} is no interval. Give the lower end first, and above 0 with tag(log, ...).")
    if is_grid and not is_int:
        raise UsageError(
            f"A grid cannot hold all of {line}. Give a choice() or a range(), or use another sampler."
        )
    return Dimension(key, "int" if is_int else "float", low, high, is_log)


def _steps(key: str, line: str, sweep: Any, is_grid: bool) -> Dimension:
    steps = (sweep.stop - sweep.start) / sweep.step if sweep.step else -1
    if not (math.isfinite(steps) and steps > 0):
        raise UsageError(f"{line} has no values. Give a start, an end and a step that leads there.")
    # As in Hydra's Optuna sweeper, the end is among the values, but not in a grid.
    last = math.ceil(steps - 1e-9) - 1 if is_grid else math.floor(steps + 1e-9)
    return Dimension(key, "steps", 0, last, start=sweep.start, step=sweep.step)


def _check_sampler(search: Search) -> None:
    if search.sampler != "tpe":
        return
    if importlib.util.find_spec("optuna") is None:
        raise UsageError(
            "The sampler tpe is Optuna's: pip install 'hydra-dist-launcher[search]', or set "
            "hydra.sweeper.sampler=random."
        )
    if search.sampler_options:
        try:
            first = Trial(0, space.by_number(search, 0), "completed", 0, None)
            tpe.needs_optuna(search, [first])
            tpe.draw(search, [first], 1)
        except Exception as error:
            raise UsageError(
                f"Optuna's TPESampler does not take hydra.sweeper.sampler's options: {error}"
            ) from None
