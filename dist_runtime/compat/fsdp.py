"""The whole gradients that FSDP2 keeps to itself after `set_requires_gradient_sync(False)`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn


def capture(modules: Iterable[nn.Module], parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """This rank's gradients that are not reduced yet, by the names of their parameters."""
    found = {}
    for name, held in _held(modules, parameters):
        gradient = held.unsharded_accumulated_grad
        if gradient is None and hasattr(held, "_unsharded_param"):
            gradient = held._unsharded_param.grad
        if gradient is not None:
            found[name] = gradient
    return found


def apply(
    modules: Iterable[nn.Module], parameters: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor]
) -> None:
    """Put back what `capture` returned, for the next backward to add to."""
    for name, held in _held(modules, parameters) if saved else ():
        held.unsharded_accumulated_grad = saved.get(name)


def _held(modules: Iterable[Any], parameters: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, Any]]:
    """FSDP2's own object for each of the parameters that it shards."""
    names = {id(parameter): name for name, parameter in parameters.items()}
    for state in (module._get_fsdp_state() for module in modules if hasattr(module, "_get_fsdp_state")):
        has_several = hasattr(state, "_fsdp_param_groups")  # in newer releases
        for group in state._fsdp_param_groups if has_several else filter(None, [state._fsdp_param_group]):
            for held in group.fsdp_params:
                if id(held.sharded_param) in names:
                    yield names[id(held.sharded_param)], held
