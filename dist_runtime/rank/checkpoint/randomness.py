"""This rank's random state."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from dist_runtime.rank import warnings

State = dict[str, Any]
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def capture(devices: Sequence[torch.device] = (), generators: Sequence[Generator] = ()) -> State:
    """The state of Python's, NumPy's and torch's generators, and of these devices and generators."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"],
        "generators": list(map(state_of, generators)),
    }


def apply(state: State, devices: Sequence[torch.device] = (), generators: Sequence[Generator] = ()) -> None:
    """Put back what `capture` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, saved in zip(
        (device for device in devices if device.type == "cuda"), state["cuda"], strict=False
    ):
        torch.cuda.set_rng_state(saved, device)
    for generator, saved in zip(generators, state["generators"], strict=False):
        set_state(generator, saved)


def state_of(generator: Generator) -> Any:
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case random.Random():
            return generator.getstate()
    return generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)


@contextlib.contextmanager
def preserved(devices: Sequence[torch.device] = (), generators: Sequence[Generator] = ()) -> Iterator[None]:
    """Undo all random draws that are made inside."""
    state = capture(devices, generators)
    try:
        yield
    finally:
        apply(state, devices, generators)


def warn_of_cudnn_dropout(modules: Iterable[nn.Module]) -> None:
    """cuDNN draws the dropout between a recurrent module's layers from a state that torch does not tell."""
    for module in modules:
        has_dropout = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
        if has_dropout and any(each.is_cuda for each in module.parameters()) and torch.backends.cudnn.enabled:
            warnings.warn(
                f"cuDNN keeps the random state of {type(module).__name__}'s dropout to itself, so a resumed "
                "run draws other masks. For an exact resume, put nn.Dropout between modules of one layer."
            )
