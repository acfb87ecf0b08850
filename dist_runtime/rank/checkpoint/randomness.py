"""This rank's random state."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from dist_runtime.rank import warnings

State = dict[str, Any]
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


class Group:
    """Generators whose states are matched by name, since an app may create some only later."""

    def __init__(self, find: Callable[[], dict[str, Generator]]) -> None:
        self._find = find

    def get_state(self) -> State:
        return {name: state_of(generator) for name, generator in self._find().items()}

    def set_state(self, state: State) -> None:
        for name, generator in self._find().items():
            if name in state:
                set_state(generator, state[name])


Generators = Sequence[torch.Generator | Group]


def capture(devices: Sequence[torch.device] = (), generators: Generators = ()) -> State:
    """The state of Python's, NumPy's and torch's generators, and of these devices and generators."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"],
        "generators": list(map(state_of, generators)),
    }


def apply(state: State, devices: Sequence[torch.device] = (), generators: Generators = ()) -> None:
    """Put back what `capture` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, saved in zip(
        (device for device in devices if device.type == "cuda"), state["cuda"], strict=False
    ):
        torch.cuda.set_rng_state(saved, device)
    set_states(generators, state["generators"])


def set_states(generators: Generators, states: Sequence[Any]) -> None:
    """Put back the states, each kind by itself: a sampler may create its generator only as it starts."""
    tensors = [state for state in states if isinstance(state, torch.Tensor)]
    for generator in generators:
        if isinstance(generator, Group):  # its state comes last, and earlier releases saved none
            generator.set_state(states[-1] if states and isinstance(states[-1], dict) else {})
        elif tensors:
            generator.set_state(tensors.pop(0))
        else:
            warnings.warn(
                "A loader has a generator whose state was not saved, so this epoch's order may differ from "
                "an unbroken run's. Create a sampler's generator in its __init__."
            )


def state_of(generator: Generator | Group) -> Any:
    match generator:
        case np.random.Generator():
            return generator.bit_generator.state
        case random.Random():
            return generator.getstate()
    return generator.get_state()


def set_state(generator: Generator | Group, state: Any) -> None:
    match generator:
        case np.random.Generator():
            generator.bit_generator.state = state
        case random.Random():
            generator.setstate(state)
        case _:
            generator.set_state(state)


@contextlib.contextmanager
def preserved(devices: Sequence[torch.device] = (), generators: Generators = ()) -> Iterator[None]:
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
