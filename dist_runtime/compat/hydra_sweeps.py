"""Composing once for the runs of a sweep that differ only in plain values.

Composing takes a tenth of a second or more, and a sweeper does it for every run before it launches the first.
"""

import contextlib
import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import wrapt
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from dist_runtime.compat import guards, internals, omegaconf_copies


class Choices:
    """Tells which of a run's overrides choose from a config group or set a key under `hydra`.

    The others are plain values. Hydra applies them last, and they reach `hydra` only by interpolation.
    """

    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        # The primary config and the command can add to the search path, and so bring further groups.
        name: str | None = master.hydra.job.config_name
        overrides: Any = OmegaConf.to_container(master.hydra.overrides.hydra)
        self._is_group = functools.cache(
            lambda key: bool(loader.get_group_options(key, None, name, overrides))
        )
        # From Hydra 1.4 on, an alias may stand for any override.
        self._aliases = {
            each.strip() for names in master.hydra.get("aliases", ()) for each in names.split(",")
        }

    def among(self, overrides: Sequence[str]) -> tuple[str, ...]:
        return tuple(filter(self._is_choice, overrides))

    def _is_choice(self, override: str) -> bool:
        key = re.split("[=@]", override.lstrip("+~"), maxsplit=1)[0]
        return key.startswith("hydra") or key in self._aliases or self._is_group(key)


@functools.cache
def speed_up_validation() -> None:
    """Have sweepers compose only the runs whose plain values do not fit a shared config.

    So every error is still Hydra's own, about the first run that has one.
    """
    if guards.check(internals.VALIDATE_BATCH, internals.APPLY_OVERRIDES):
        omegaconf_copies.speed_up()
        patched = internals.VALIDATE_BATCH
        wrapt.wrap_function_wrapper(patched.module, patched.name, _validate_doubtful)


def _validate_doubtful(validate: Callable[..., None], sweeper: Any, args: Any, kwargs: Any) -> None:
    batch = args[0] if args else kwargs["batch"]
    if context := getattr(sweeper, "hydra_context", None):
        legal = _known_to_be_legal(context.config_loader, sweeper.config, batch)
        batch = [overrides for overrides in batch if tuple(overrides) not in legal]
    validate(batch)


def _known_to_be_legal(
    loader: ConfigLoader, master: DictConfig, batch: Sequence[Sequence[str]]
) -> set[tuple[str, ...]]:
    from hydra._internal.config_loader_impl import ConfigLoaderImpl

    choices, by_choices = Choices(loader, master), defaultdict(list)
    for overrides in batch:
        by_choices[choices.among(overrides)].append(tuple(overrides))
    parse, legal = functools.cache(OverridesParser.create(loader).parse_override), set()
    for chosen, runs in by_choices.items():
        with contextlib.suppress(Exception):  # Hydra meets it again as it composes the runs that are left
            # Hydra 1.3 takes a dict under a group's name for a plain value, whose place in the run matters.
            if any(isinstance(parse(choice).value(), dict) for choice in chosen):
                continue
            shared = loader.load_sweep_config(master, list(chosen))
            if _reads_plain_values(shared.hydra.job):
                continue
            with open_dict(shared):
                del shared["hydra"]  # most of what each run would copy
            for run in runs:
                values = [parse(override) for override in run if override not in chosen]
                if not any(value.is_sweep_override() for value in values):
                    ConfigLoaderImpl._apply_overrides_to_config(values, copy.deepcopy(shared))
                    legal.add(run)
    return legal


def _reads_plain_values(job: DictConfig) -> bool:
    """Whether the keys of `hydra.job` that Hydra resolves as it composes may depend on a run's values."""
    raw: Any = OmegaConf.to_container(job)
    return "${" in str([raw.get("env_copy"), raw.get("config")])
