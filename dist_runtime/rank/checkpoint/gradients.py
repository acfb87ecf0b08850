"""Gradients that no optimizer has used yet, as in the middle of an accumulation.

Most loops clear their gradients only as the next step begins. So each optimizer step marks those that it has
used, and only the ones that have changed since are saved.
"""

import functools
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint.shared import Tensors

_USED = "_dist_runtime_used"  # on a gradient: its version at the last step, and whether it served one before
_RESTORED = "_dist_runtime_restored"


@functools.cache
def mark_when_used() -> None:
    """Have every optimizer mark the gradients that it steps with."""
    register_optimizer_step_post_hook(torch.compiler.disable(_mark))


def capture(parameters: Tensors) -> dict[str, torch.Tensor | None]:
    """This rank's pending gradients, and None for each that the next step finds as zeros.

    Zeros matter after `zero_grad(set_to_none=False)`: an optimizer skips only a parameter with no gradient.
    """
    found: dict[str, torch.Tensor | None] = {}
    for name, parameter in parameters.items():
        if (gradient := parameter.grad if parameter.is_leaf else None) is None:
            continue
        used_version, is_reused = getattr(gradient, _USED, (None, False))
        if used_version != gradient._version:
            found[name] = _pending(gradient.detach())
        elif is_reused and not gradient.is_sparse:
            found[name] = None
    return found


@torch.no_grad()
def apply(parameters: Tensors, saved: dict[str, torch.Tensor | None]) -> None:
    """Put back what `capture` returned."""
    for name, parameter in parameters.items():
        if name not in saved:
            if parameter.is_leaf and hasattr(parameter.grad, _RESTORED):  # by an earlier restore
                parameter.grad = None
            continue
        gradient = saved[name]
        if gradient is None:
            gradient = torch.zeros_like(parameter)
        if parameter.grad is not None and parameter.grad.layout == gradient.layout:
            parameter.grad.copy_(gradient)  # it may be a view of DDP's bucket, or part of a CUDA graph
        else:
            parameter.grad = gradient.to(parameter.device)
        setattr(parameter.grad, _RESTORED, True)


def _pending(gradient: torch.Tensor) -> torch.Tensor | None:
    if isinstance(gradient, dtensor.DTensor):
        return gradient.clone()  # torch.save fails on one that is a view, as FSDP's are
    return gradient if gradient.is_sparse or gradient.any() else None


def _mark(optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is not None:
                setattr(gradient, _USED, (gradient._version, hasattr(gradient, _USED)))
