"""Settings that the app has changed since a checkpoint was saved, and that loading it would undo.

A checkpoint notes the settings as the app had built them. Those that it builds differently now have been
changed by the user, whatever training has done to them in between.
"""

import collections
import contextlib
import copy
import logging
import warnings as python_warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from dist_runtime.rank import link, warnings
from dist_runtime.rank.checkpoint import plain

log = logging.getLogger(__name__)

Values = dict[str, Any]  # numbers and texts, by paths such as optimizer.0.lr

SEED = "the seed"

_COUNTERS = {"last_epoch", "_last_lr", "_step_count", "_get_lr_called_within_step", "_is_initial"}
# An optimizer's settings that must suit its loaded state: those that choose an algorithm, and the others.
_VARIANTS = ("amsgrad", "centered")
_NO_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", *_VARIANTS}
# Those that multiply the current rate, where others set it from their base rate.
_RELATIVE = (
    lr_scheduler.ChainedScheduler, lr_scheduler.ConstantLR, lr_scheduler.CosineAnnealingLR,
    lr_scheduler.ExponentialLR, lr_scheduler.LinearLR, lr_scheduler.MultiplicativeLR,
    lr_scheduler.MultiStepLR, lr_scheduler.PolynomialLR, lr_scheduler.StepLR,
)  # fmt: skip
_INNER = "_schedulers"  # in the state of a SequentialLR or ChainedScheduler
_DEEPEST, _LONGEST = 4, 64


def are_changed_on_purpose() -> bool:
    """Whether `dist-sweep resume --set` has changed this run's config."""
    supervisor = link.current()
    return supervisor is not None and bool(supervisor.assignment.run.changes)


class Hyperparameters:
    """The settings of a training's objects at the moment that this is made.

    Args:
        others: Further state. A changed number in it is only warned of.
    """

    def __init__(
        self, optimizers: Mapping[str, Optimizer], schedulers: Mapping[str, Any], others: Mapping[str, object]
    ) -> None:
        self._optimizers, self._schedulers = optimizers, schedulers
        self._ours = self._read()
        variants = {
            name: [{key: group[key] for key in _VARIANTS if key in group} for group in each.param_groups]
            for name, each in optimizers.items()
        }
        self.values = self._ours | dict([*_flatten("", others), *_flatten("", variants)])
        if torch.initial_seed() < 2**32:  # a larger one was drawn at random
            self.values[SEED] = torch.initial_seed()

    def changed_since(self, earlier: Values) -> list[str]:
        return [path for path, value in self.values.items() if repr(earlier.get(path, value)) != repr(value)]

    @contextlib.contextmanager
    def outlasting(self, earlier: Values | None) -> Iterator[None]:
        """Have the changed settings take effect, though the block loads a checkpoint.

        A checkpoint of an earlier release has no `earlier` values, so then it is compared as it was loaded.
        """
        if earlier is not None and not self.changed_since(earlier):
            yield
            self._follow_lambdas()
            return
        groups = {name: list(map(_settings_of, each.param_groups)) for name, each in self._optimizers.items()}
        states = {name: copy.deepcopy(each.state_dict()) for name, each in self._schedulers.items()}
        yield
        earlier = self._as_loaded() if earlier is None else earlier
        changed = set(self.changed_since(earlier)) - {SEED}
        for name, optimizer in self._optimizers.items():
            its_states = {key: states[key] for key in states if _drives(self._schedulers[key], optimizer)}
            self._apply(name, groups[name], its_states, {path: earlier[path] for path in changed})
        self._follow_lambdas()
        if taken := sorted(changed & self._ours.keys()):
            log.info("Going on with %s", self._describe(taken, earlier))
        if undone := sorted(changed - self._ours.keys()):
            warnings.warn(
                f"The app has changed {self._describe(undone, earlier)}, which the checkpoint undoes. To "
                "have that take effect, set it after restore()."
            )

    def warn_of_changes(self, earlier: Values) -> None:
        """For a run that is only restarted. It must end as an unbroken one would, so the checkpoint wins."""
        if undone := sorted(set(self.changed_since(earlier)) & self._ours.keys()):
            warnings.warn(
                f"The app has changed {', '.join(undone[:5])} since its checkpoint, whose values stay. To go "
                "on with new ones, use start_from= in a new run, or `dist-sweep resume --set`."
            )

    def _follow_lambdas(self) -> None:
        """Take each LambdaLR's rate from its function, in which no change can be seen."""
        for optimizer in self._optimizers.values():
            match [each for each in self._schedulers.values() if _drives(each, optimizer)]:
                case [LambdaLR() as scheduler]:
                    parts = optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas
                    for group, base, factor in zip(*parts, strict=False):
                        _set(group, "lr", float(base * factor(scheduler.last_epoch)))

    def _read(self) -> Values:
        found = {name: list(map(_settings_of, each.param_groups)) for name, each in self._optimizers.items()}
        states = {name: each.state_dict() for name, each in self._schedulers.items()}
        return dict([*_flatten("", found), *_flatten("", states)])

    def _as_loaded(self) -> Values:
        """The loaded values that training is known not to have changed."""
        loaded = self._read()
        adaptive = tuple(f"{name}." for name, each in self._schedulers.items() if _position(each) is None)
        scheduled = {
            path.removesuffix("initial_lr") + "lr" for path in loaded if path.endswith(".initial_lr")
        }
        return {
            path: value
            for path, value in loaded.items()
            if not (path in scheduled or path.startswith(adaptive))
        }

    def _apply(self, name: str, built: list[Values], states: dict[str, Values], earlier: Values) -> None:
        """Put the changed settings into one optimizer and its schedulers. `earlier` has their old values."""
        groups, schedulers = self._optimizers[name].param_groups, [self._schedulers[key] for key in states]

        def is_changed(prefix: str) -> bool:
            return any(path == prefix or path.startswith(f"{prefix}.") for path in earlier)

        for number, (group, settings) in enumerate(zip(groups, built, strict=False)):
            for key in (key for key in settings if is_changed(f"{name}.{number}.{key}")):
                before = earlier.get(f"{name}.{number}.{key}")
                is_decayed = key == "lr" and before and float(group[key]) != before
                _set(group, key, settings[key] * float(group[key]) / before if is_decayed else settings[key])
            first_lr = earlier.get(f"{name}.{number}.initial_lr")
            if first_lr and not is_changed(f"{name}.{number}.lr"):  # a warm-up begins at 0 whatever its peak
                _set(group, "lr", float(group["lr"]) * settings["initial_lr"] / first_lr)
        touches_schedule = any(
            map(is_changed, [*states, *(f"{name}.{at}.initial_lr" for at in range(len(built)))])
        )
        if touches_schedule and len(groups) == len(built) and _can_be_replayed(schedulers):
            for group, settings in zip(groups, built, strict=True):
                _set(group, "lr", settings["lr"])
            _replay(schedulers, list(states.values()))
            return
        for (key, state), scheduler in zip(states.items(), schedulers, strict=True):
            if is_changed(key):
                scheduler.load_state_dict(_with_changes(key, scheduler.state_dict(), state, is_changed))

    def _describe(self, paths: list[str], earlier: Values) -> str:
        return ", ".join(f"{path}={self.values[path]} (it was {earlier[path]})" for path in paths[:5])


def is_scheduler(value: object) -> bool:
    """Whether it sets an optimizer's learning rate, as torch's schedulers do."""
    return isinstance(value, LRScheduler | ReduceLROnPlateau)


def _can_be_replayed(schedulers: list[Any]) -> bool:
    """Of those that step at different paces the order is not known, so it must not matter."""
    positions = set(map(_position, schedulers))
    is_order_known = len(positions) < 2
    return None not in positions and (is_order_known or all(type(each) in _RELATIVE for each in schedulers))


def _replay(schedulers: list[Any], built: list[Values]) -> None:
    """Take schedulers from the state in which they were built to the step that they have been loaded at."""
    left = []
    for scheduler, state in zip(schedulers, built, strict=True):
        target = _position(scheduler) or 0
        scheduler.load_state_dict(state)
        left.append(target - (_position(scheduler) or 0))
    with python_warnings.catch_warnings():
        python_warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for turn in range(max(left, default=0)):
            for scheduler in (each for each, count in zip(schedulers, left, strict=True) if turn < count):
                scheduler.step()


def _position(scheduler: Any) -> int | None:
    """The steps that a scheduler has taken. None if to take them again would not give its rate."""
    position = getattr(scheduler, "last_epoch", None)
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):  # only those inside it count
        state = scheduler.state_dict()
        while "last_epoch" not in state and _INNER in state:
            state = state[_INNER][0]
        position = state.get("last_epoch")
    return position if isinstance(position, int) and not isinstance(scheduler, ReduceLROnPlateau) else None


def _with_changes(path: str, loaded: Values, built: Values, is_changed: Callable[[str], bool]) -> Values:
    """A scheduler's loaded state with its changed settings. Those inside it keep their counters too."""
    news = {part: value for part, value in built.items() if is_changed(f"{path}.{part}")}
    if _INNER in news:
        pairs = enumerate(zip(loaded[_INNER], built[_INNER], strict=False))
        news[_INNER] = [_with_changes(f"{path}.{_INNER}.{at}", *pair, is_changed) for at, pair in pairs]
    return loaded | news


def _drives(scheduler: Any, optimizer: Optimizer) -> bool:
    # By the groups, since frameworks wrap the optimizer.
    return getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is optimizer.param_groups


def _settings_of(group: Mapping[str, Any]) -> Values:
    kept = {key: value for key, value in group.items() if key not in _NO_SETTINGS}
    return {key: value.item() if _is_scalar(value) else value for key, value in kept.items()}


def _set(group: dict[str, Any], key: str, value: object) -> None:
    if _is_scalar(group.get(key)):
        group[key].fill_(value)
    else:
        group[key] = value


def _is_scalar(value: object) -> bool:
    return (
        type(value) is torch.Tensor and value.dim() == 0 and value.is_floating_point() and not value.is_meta
    )


def _flatten(path: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if _is_scalar(value):
        yield path, value.item()
    elif isinstance(value, bool | str | None):
        yield path, value
    elif isinstance(value, int | float):
        yield path, float(value)  # so that 1 and 1.0 are one setting
    elif plain.is_record(value):
        yield from _flatten(path, vars(value), depth)
    elif isinstance(value, Mapping | list | tuple) and depth <= _DEEPEST:
        items = list(value.items() if isinstance(value, Mapping) else enumerate(value[:_LONGEST]))
        if isinstance(value, collections.Counter):  # MultiStepLR's milestones
            yield path, repr(items)
        for key, each in items[: None if depth < 2 else _LONGEST]:
            if isinstance(key, str | int) and key not in _COUNTERS:
                yield from _flatten(f"{path}.{key}" if path else str(key), each, depth + 1)
