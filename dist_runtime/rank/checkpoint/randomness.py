"""This rank's random state."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

State = dict[str, Any]


def capture(devices: Sequence[torch.device] = (), generators: Sequence[torch.Generator] = ()) -> State:
    """The state of Python's, NumPy's and torch's generators, and of these devices and generators."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"],
        "generators": [generator.get_state() for generator in generators],
    }


def apply(
    state: State, devices: Sequence[torch.device] = (), generators: Sequence[torch.Generator] = ()
) -> None:
    """Put back what `capture` returned."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    for device, saved in zip(
        (device for device in devices if device.type == "cuda"), state["cuda"], strict=False
    ):
        torch.cuda.set_rng_state(saved, device)
    for generator, saved in zip(generators, state["generators"], strict=False):
        generator.set_state(saved)


@contextlib.contextmanager
def preserved(
    devices: Sequence[torch.device] = (), generators: Sequence[torch.Generator] = ()
) -> Iterator[None]:
    """Undo all random draws that are made inside."""
    state = capture(devices, generators)
    try:
        yield
    finally:
        apply(state, devices, generators)
