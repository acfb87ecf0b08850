"""The things that an app asks us to keep, sorted into those that the ranks share and each rank's own."""

import copy
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from dist_runtime.rank.checkpoint import loaders, optimizers, plain, serialisation
from dist_runtime.rank.checkpoint.optimizers import parameters_of
from dist_runtime.rank.checkpoint.shared import (
    LooseParameters,
    Shared,
    SharedModule,
    SharedOptimizer,
    Tensors,
)

LOOSE = ":parameters"  # after an optimizer's name, the entry that we add for its loose parameters

_STATE_DICTS = ({"state", "param_groups"}, {"last_epoch", "_last_lr"})


@dataclass(frozen=True)
class Own:
    """An entry that each rank saves for itself."""

    value: Any
    may_follow: bool  # to another number of ranks, if it was the same on all
    originals: plain.Originals = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        return isinstance(self.value, nn.Module | Optimizer | nn.Parameter)

    def capture(self) -> Any:
        value = self.value
        if plain.is_plain(value):
            return plain.capture_entry(value, self.originals)
        if optimizers.is_zero(value):
            return optimizers.zero_state_dict(value)
        if isinstance(value, Optimizer):
            return optimizers.state_dict(value)
        return loaders.capture(value) if isinstance(value, DataLoader) else value.state_dict()

    def apply(self, saved: Any) -> None:
        value = self.value
        if plain.is_plain(value):
            plain.apply_entry(value, saved)
        elif optimizers.is_zero(value):
            optimizers.load_zero(value, saved)
        elif isinstance(value, Optimizer):
            optimizers.load(value, saved)
        elif isinstance(value, DataLoader):
            loaders.apply(value, saved)
        else:
            value.load_state_dict(saved)


class Entries:
    """A Checkpointer's state. Creating one refuses what a save would fail on, or lose."""

    def __init__(self, state: Mapping[str, Any], per_rank: Collection[str]) -> None:
        if unknown := set(per_rank) - state.keys():
            raise ValueError(f"per_rank names {sorted(unknown)}, but the state has only {list(state)}.")
        for name, value in state.items():
            _check(name, value)
        self.modules = {
            name: SharedModule(each) for name, each in state.items() if isinstance(each, nn.Module)
        }
        self.optimizers = {name: each for name, each in state.items() if isinstance(each, Optimizer)}
        self._tensors = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
        stages = {id(each) for name in per_rank if name in self.modules for each in state[name].parameters()}
        self._shared: dict[str, Shared] = {
            name: module for name, module in self.modules.items() if name not in per_rank
        }
        for name, optimizer in self.optimizers.items():
            optimizers.note_as_built(optimizer)
            trains_a_stage = not stages.isdisjoint(map(id, parameters_of(optimizer)))
            is_own = name in per_rank or trains_a_stage or optimizers.is_zero(optimizer)
            if not is_own and optimizers.has_torchs_form(optimizer.state_dict()):
                self._shared[name] = SharedOptimizer(optimizer)
        self.own = {
            name: Own(
                value,
                may_follow=name not in per_rank and not isinstance(value, DataLoader | Optimizer),
                originals=plain.originals_in(value),
            )
            for name, value in state.items()
            if name not in self._shared
        }

    def shared(self) -> dict[str, Shared]:
        """The modules and optimizers that are saved once, and the parameters that only an optimizer holds."""
        return self._shared | {name: LooseParameters(each) for name, each in self._loose().items()}

    def held_parameters(self) -> Tensors:
        """The modules' parameters and the tensors among the entries, as ENTRY.KEY and ENTRY."""
        return self._tensors | {
            f"{name}.{key}": parameter
            for name, module in self.modules.items()
            for key, parameter in module.parameters().items()
        }

    def parameters(self) -> Tensors:
        """All that may have a gradient, each under one name."""
        loose = {f"{name}.{key}": each for name, of in self._loose().items() for key, each in of.items()}
        named = self.held_parameters() | loose
        return {name: named[name] for name in {id(each): name for name, each in named.items()}.values()}

    def identities(self) -> frozenset[int]:
        """The ids by which two Checkpointers are seen to save the same things, through any wrapper."""
        others = (own.value for name, own in self.own.items() if name not in self.modules)
        return frozenset(map(id, [*others, *self.optimizers.values(), *self.submodules().values()]))

    def modes(self) -> dict[str, bool]:
        """Whether each module and submodule is in training mode."""
        return {name: module.training for name, module in self.submodules().items()}

    def set_modes(self, modes: Mapping[str, bool]) -> None:
        for name, module in self.submodules().items():
            module.training = modes.get(name, module.training)

    def submodules(self) -> dict[str, nn.Module]:
        return {
            f"{name}.{prefix}": submodule
            for name, module in self.modules.items()
            for prefix, submodule in module.submodules().items()
        }

    def keep_light_state(self) -> Callable[[], None]:
        """Copy the plain entries, the schedulers and the optimizers' numbers, such as learning rates.

        Returns a function that puts the copies back.
        """
        light = (
            own
            for own in self.own.values()
            if plain.is_plain(own.value) or isinstance(own.value, LRScheduler)
        )
        kept = [(own, copy.deepcopy(own.capture())) for own in light]
        resets = list(map(optimizers.keep_settings, self.optimizers.values()))

        def put_back() -> None:
            for own, state in kept:
                own.apply(state)
            for reset in resets:
                reset()

        return put_back

    def _loose(self) -> dict[str, Tensors]:
        held = set(map(id, self.held_parameters().values()))
        found = {
            name + LOOSE: {
                str(index): parameter
                for index, parameter in enumerate(parameters_of(optimizer))
                if id(parameter) not in held and not nn.parameter.is_lazy(parameter)
            }
            for name, optimizer in self.optimizers.items()
        }
        return {name: parameters for name, parameters in found.items() if parameters}


def _check(name: str, value: Any) -> None:
    if not (isinstance(name, str) and name and "." not in name):
        raise TypeError(f"{name!r} cannot name a part of a checkpoint. Use a string with no dot in it.")
    if problem := _why_not_restorable(value):
        raise TypeError(f"{name!r}, a {type(value).__name__}, {problem}")
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and isinstance(value, nn.Module) and fsdp.FullyShardedDataParallel.fsdp_modules(value):
        raise TypeError(f"{name!r} uses FSDP1, whose optimizer shards cannot be told apart. Use fully_shard.")
    if isinstance(value, nn.Module | DataLoader):  # asking a loader would start it
        return
    try:
        state = Own(value, may_follow=False).capture()
        if not isinstance(value, Optimizer):
            serialisation.check(state)
    except Exception as error:
        raise TypeError(
            f"The state of {name!r} cannot be saved ({error}). It must be there on every rank, "
            "and hold only what pickles."
        ) from error


def _why_not_restorable(value: object) -> str:
    if loaders.is_stateful(value) or isinstance(value, torch.Tensor):
        return ""
    if isinstance(value, dict) and any(marks <= value.keys() for marks in _STATE_DICTS):
        return "is a copy of an optimizer's or a scheduler's state. Pass the object, not its state_dict()."
    if plain.is_plain(value):
        inner = plain.find_live_object(value)
        return (
            ""
            if inner is None
            else f"holds a {type(inner).__name__}. Give that a name of its own in the state."
        )
    if isinstance(value, DataLoader):
        cure = "Pass it to Checkpointer.epochs() instead, or use torchdata's StatefulDataLoader."
    else:
        cure = 'Keep it in a dict, such as {"best_loss": 0.5}, which is restored in place.'
    return f"has no state_dict() and load_state_dict(). {cure}"
