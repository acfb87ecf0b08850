"""Each rank's state that no `state_dict()` has: pending gradients, DDP's order and torchmetrics' sums."""

from typing import Any

import msgspec

from dist_runtime.compat import ddp, fsdp
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import gradients, metric_sums
from dist_runtime.rank.checkpoint.entries import Entries


def watch(world_size: int) -> None:
    """Start to follow what `capture` needs to know."""
    gradients.mark_when_used()
    if world_size > 1:
        ddp.watch(warnings.warn)


def capture(entries: Entries) -> dict[str, Any]:
    """That state, as data that pickles."""
    parameters, modules = entries.parameters(), entries.submodules()
    return {
        "gradients": gradients.capture(parameters),
        "fsdp": fsdp.capture(modules.values(), parameters),
        "ddp": msgspec.to_builtins(ddp.capture(parameters)),
        "metrics": metric_sums.capture(modules),
    }


def apply(entries: Entries, saved: dict[str, Any]) -> None:
    """Put back what `capture` returned."""
    parameters, modules = entries.parameters(), entries.submodules()
    gradients.apply(parameters, saved["gradients"])
    fsdp.apply(modules.values(), parameters, saved["fsdp"])
    ddp.apply(parameters, msgspec.convert(saved["ddp"], dict[str, ddp.Saved]))
    metric_sums.apply(modules, saved["metrics"])


def has_gradients(saved: dict[str, Any]) -> bool:
    """Whether it was saved in the middle of an accumulation."""
    return bool(saved["fsdp"]) or any(each is not None for each in saved["gradients"].values())
