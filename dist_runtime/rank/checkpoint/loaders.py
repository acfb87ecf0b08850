"""Data loaders: their state, and the random numbers that `iter(loader)` draws."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dist_runtime.compat import torch_patches
from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import randomness


def is_stateful(value: object) -> bool:
    """Whether it has `state_dict()` and `load_state_dict()`."""
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


def length(loader: Any) -> int | None:
    """How many batches it has, if it tells."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def parts(loader: Any) -> list[Any]:
    """The loader and whatever decides its order."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    found = [loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    found.append(getattr(loader, "dataset", None))
    return list({id(part): part for part in found if part is not None}.values())


def generators(loader: Any) -> list[torch.Generator]:
    """The random generators of a loader, its sampler and its data set."""
    found = (getattr(part, "generator", None) for part in parts(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def capture(loader: Any) -> dict[str, Any]:
    """A loader's state, if it has any, and that of its generators."""
    state = torch_patches.loader_state(loader) if is_stateful(loader) else None
    return {"state": state, "generators": [generator.get_state() for generator in generators(loader)]}


def apply(loader: Any, saved: dict[str, Any], *, from_next_epoch: bool = False) -> None:
    """Put back what `capture` returned."""
    state = saved["state"]
    if state is not None and is_stateful(loader):
        if from_next_epoch and "_iterator_finished" in state:  # the app may have left the epoch early
            state = {**state, "_iterator_finished": True}
        loader.load_state_dict(state)
        # The iterator that takes up the saved one draws a seed, where an unbroken run draws nothing. It
        # cannot be made now, since the app may have yet to tell its sampler the epoch.
        torch_patches.around_next_iterator(
            loader, lambda: randomness.preserved(generators=generators(loader))
        )
    for generator, generator_state in zip(generators(loader), saved["generators"], strict=False):
        generator.set_state(generator_state)


def fast_forward(batches: Iterator[object], wanted: int, count: Callable[[], int] | None = None) -> None:
    """Drop batches until `wanted` are taken. A source that reads ahead tells its own `count`."""
    taken = count() if count else 0
    with contextlib.suppress(StopIteration):
        while taken < wanted:
            next(batches)
            taken = count() if count else taken + 1
    if taken < wanted:
        raise CheckpointError(
            f"The checkpoint is at batch {wanted} of its epoch, but the loader has only {taken}. "
            "Resume with the same data and batch size."
        )
