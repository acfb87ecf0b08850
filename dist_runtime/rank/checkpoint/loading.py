"""`load_checkpoint()`: some entries of any checkpoint, for a process that is not resuming that run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dist_runtime.errors import CheckpointError
from dist_runtime.protocol import progress
from dist_runtime.rank.checkpoint import directory, integrity
from dist_runtime.rank.checkpoint.reader import Reader
from dist_runtime.rank.checkpoint.saving import SHARED_FILE


def load_checkpoint(path: str | os.PathLike[str], state: Mapping[str, Any]) -> int:
    """Load the entries in `state`, and return the step at which they were saved.

    It changes no file and needs no other rank. The random state and the place in the loops stay as they are.

    Args:
        path: A run's folder, its `checkpoints`, or one checkpoint. Of several, the newest whole one is read.
        state: Some or all of what the `Checkpointer` had, under the same names.

    Raises:
        CheckpointError: There is no checkpoint, or it lacks one of the entries.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f'The state is a {type(state).__name__}. Pass a dict, like {{"model": model}}.')
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    device = (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_initialized()
        else torch.device("cpu")
    )
    with progress.own.busy():
        checkpoint = directory.first_whole(directory.find(Path(path).absolute()))
        if SHARED_FILE not in integrity.read_manifest(checkpoint).sizes:
            raise CheckpointError(
                f"{checkpoint} was saved by a ResumeCallback, in its framework's format. Give the "
                "lightning.ckpt in it to load_from_checkpoint(), or its checkpoint-N to from_pretrained()."
            )
        try:
            return Reader(checkpoint, [device], rank, world_size).load_some(state)
        except CheckpointError as error:
            raise CheckpointError(f"Loading {checkpoint} failed: {error}.") from None
