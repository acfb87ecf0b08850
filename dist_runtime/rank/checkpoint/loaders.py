"""Data loaders: their state, and the random numbers that `iter(loader)` draws."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from dist_runtime.compat import torch_patches
from dist_runtime.errors import CheckpointError
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import randomness


def is_stateful(value: object) -> bool:
    """Whether it has `state_dict()` and `load_state_dict()`."""
    has_both = all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
    # Accelerate's loaders have them even where they do not work.
    return has_both and _attributes(value).get("use_stateful_dataloader") is not False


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


def wrapped_by(loader: Any) -> list[DataLoader[Any]]:
    """The loaders inside a wrapper, such as one that prefetches."""
    return [each for each in _attributes(loader).values() if isinstance(each, DataLoader)]


def generators(*loaders: Any) -> list[torch.Generator | randomness.Group]:
    """The random generators of these loaders, their samplers and their data sets."""
    # Torch's own come first and singly, as in the checkpoints of earlier releases.
    found = (getattr(part, "generator", None) for loader in loaders for part in parts(loader))
    torchs = [generator for generator in found if isinstance(generator, torch.Generator)]
    return [*torchs, randomness.Group(lambda: dict(_other_generators(loaders)))]


def capture(loader: Any) -> dict[str, Any]:
    """A loader's state, if it has any, and that of its generators."""
    state = torch_patches.loader_state(loader) if is_stateful(loader) else None
    if isinstance(getattr(loader, "dataset", None), IterableDataset) and _lacks_a_streams_state(state):
        warnings.warn(
            "StatefulDataLoader has an IterableDataset with no state_dict(), and so skips batches after a "
            "second resume in one epoch. Give the data set one, or pass a plain DataLoader to epochs()."
        )
    return {"state": state, "generators": list(map(randomness.state_of, generators(loader)))}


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
    randomness.set_states(generators(loader), saved["generators"])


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


def _other_generators(loaders: Sequence[Any]) -> Iterator[tuple[str, randomness.Generator]]:
    """Those under any name. A loader that has state jumps by its own means, which we must not disturb."""
    outer = [loader for loader in loaders if not is_stateful(loader)]
    inner = [each for loader in outer for each in wrapped_by(loader) if not is_stateful(each)]
    near = [part for loader in (*outer, *inner) for part in parts(loader)]
    for number, part in enumerate([*near, *(getattr(part, "sampler", None) for part in near)]):
        for name, each in {} if is_stateful(part) else _attributes(part).items():
            if isinstance(each, randomness.Generator) and not isinstance(each, random.SystemRandom):
                yield f"{number}.{name}.{type(each).__module__}.{type(each).__name__}", each


def _attributes(part: object) -> Mapping[str, object]:
    return getattr(part, "__dict__", {})


def _lacks_a_streams_state(state: object) -> bool:
    """Whether this is torchdata's state, with none of a data set or of its iterator in it."""
    found = list(_values_of(state, ("dataset_state", "dataset_iter_state")))
    return bool(found) and all(each is None for each in found)


def _values_of(state: object, keys: tuple[str, ...]) -> Iterator[object]:
    for key, value in state.items() if isinstance(state, dict) else ():
        yield from [value] if key in keys else _values_of(value, keys)
