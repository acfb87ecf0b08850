"""Resuming DistributedDataParallel with the same sums.

After its first step, DDP regroups its buckets by the order in which the gradients became ready. On more than
two ranks the grouping decides the last bits of each sum, so a resumed run's first step would differ. We note
that order, and replay it with zeros before a resumed run's first forward.

A model is known by its first trainable parameter, so the app may save it without its wrapper, or wrap it
later.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from dist_runtime.compat import guards, internals


class Saved(Struct, frozen=True):
    """What one DistributedDataParallel has learned."""

    parameters: int  # how many it trains
    order: list[int]  # of their gradients, in the first backward that was reduced
    syncs_buffers: bool  # in its next forward, which it does not after one under no_sync()


class _Watcher:
    """Notes the order of one model's gradients."""

    def __init__(self, model: DistributedDataParallel, parameters: list[nn.Parameter]) -> None:
        self.model, self.count = weakref.ref(model), len(parameters)
        self.order: dict[int, None] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._note, number))
            for number, parameter in enumerate(parameters if _regroups(model) else [])
        ]

    def stop_if_known(self) -> None:
        while self.order and self._hooks:
            self._hooks.pop().remove()

    def _note(self, number: int, _parameter: torch.Tensor) -> None:
        if (model := self.model()) is not None and model.require_backward_grad_sync:
            self.order[number] = None


_watchers: "weakref.WeakKeyDictionary[DistributedDataParallel, _Watcher]" = weakref.WeakKeyDictionary()
_by_parameter = WeakIdKeyDictionary()  # the watcher of a model that has run, or else what was restored for it


@functools.cache
def watch(warn: Callable[[str], None]) -> None:
    """From now on, watch each model from its first training forward."""
    guards.check(internals.DDP_PRE_FORWARD, internals.DDP_PREPARE)
    pre_forward: Any = DistributedDataParallel._pre_forward

    def watching(model: DistributedDataParallel, /, *inputs: Any, **kwargs: Any) -> Any:
        if (watcher := _watchers.get(model)) is not None:
            watcher.stop_if_known()
        elif torch.is_grad_enabled():
            _begin(model, warn)
        elif (saved := _restored(model)) is not None:
            _resume_buffer_syncs(model, saved)
        return pre_forward(model, *inputs, **kwargs)

    DistributedDataParallel._pre_forward = torch.compiler.disable(watching)  # type: ignore[method-assign]


def capture(parameters: Mapping[str, torch.Tensor]) -> dict[str, Saved]:
    """What the models that train these parameters have learned."""
    found = {}
    for name, parameter in parameters.items():
        known = _by_parameter.get(parameter)
        if isinstance(known, Saved):
            found[name] = known
        elif known is not None and (model := known.model()) is not None:
            found[name] = Saved(known.count, list(known.order), model.require_forward_param_sync)
    return found


def apply(parameters: Mapping[str, torch.Tensor], saved: Mapping[str, Saved]) -> None:
    """Keep what `capture` returned for each model's first forward."""
    for name in saved.keys() & parameters.keys():
        if not isinstance(_by_parameter.get(parameters[name]), _Watcher):
            _by_parameter[parameters[name]] = saved[name]


def _begin(model: DistributedDataParallel, warn: Callable[[str], None]) -> None:
    parameters, saved = _trainable(model), _restored(model)
    watcher = _watchers[model] = _Watcher(model, parameters)
    if model.static_graph and model.process_group.size() > 2:
        warn(
            "With static_graph=True on more than 2 ranks, DDP sums in another order just after a resume, so "
            "the last bits of the weights will differ. Leave static_graph off if they must not."
        )
    if _has_stateful_hook(model):
        warn(
            "DDP has a communication hook with state. If that changes in training, as PowerSGD's does, a "
            "resumed run will differ unless an entry of the Checkpointer saves it."
        )
    if _regroups(model) and _has_stateful_hook(model):
        warn(
            "With a communication hook that has state, on more than 2 ranks, DDP sums in another order just "
            "after a resume, so the weights will differ. Pass find_unused_parameters=True if they must not."
        )
    if saved is not None:
        _resume_buffer_syncs(model, saved)
        if saved.order and _regroups(model) and not _has_stateful_hook(model):
            _replay(model, [parameters[number] for number in saved.order])
            watcher.order = dict.fromkeys(saved.order)
    if parameters:
        _by_parameter[parameters[0]] = watcher


def _trainable(model: DistributedDataParallel) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _restored(model: DistributedDataParallel) -> Saved | None:
    parameters = _trainable(model)
    known = _by_parameter.get(parameters[0]) if parameters else None
    return known if isinstance(known, Saved) and known.parameters == len(parameters) else None


def _resume_buffer_syncs(model: DistributedDataParallel, saved: Saved) -> None:
    model.require_forward_param_sync &= saved.syncs_buffers


def _regroups(model: DistributedDataParallel) -> bool:
    """Whether it will regroup its buckets in a way that changes a sum, and that a replay repeats."""
    has_own_way = (
        model.find_unused_parameters or model.static_graph or getattr(model, "_use_python_reducer", False)
    )
    return model.process_group.size() > 2 and hasattr(model, "reducer") and not has_own_way


def _has_stateful_hook(model: DistributedDataParallel) -> bool:
    """Whether it has a hook, such as PowerSGD's, that would take a replay for a step."""
    return any(not isinstance(state, ProcessGroup | None) for _, state in getattr(model, "_comm_hooks", ()))


@contextlib.contextmanager
def _without_hooks(parameter: Any) -> Iterator[None]:
    """Keep the app's hooks from seeing a replay. One may step an optimizer."""
    tables = [each for each in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks) if each]
    kept = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def _replay(model: DistributedDataParallel, ordered: list[nn.Parameter]) -> None:
    # An app that has taken a step of its own before restoring has shown DDP the order already.
    if model._has_rebuilt_buckets or model.reducer._rebuild_buckets():
        return
    embeddings = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    sparse = {id(each.weight) for each in embeddings if each.sparse}
    pending = [parameter.grad for parameter in ordered]
    model.reducer.prepare_for_backward([])
    for parameter in ordered:
        parameter.grad, zeros = None, torch.zeros_like(parameter)
        with _without_hooks(parameter):
            parameter.backward(zeros.to_sparse(1) if id(parameter) in sparse else zeros)
    for parameter, gradient in zip(ordered, pending, strict=True):
        parameter.grad = gradient
