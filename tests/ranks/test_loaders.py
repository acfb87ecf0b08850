"""Loaders whose order comes from generators and workers that are not in the usual places."""

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_runtime import Checkpointer
from support.attempts import assert_exact, warnings_of
from support.training import seed

ROWS = torch.arange(12)


class Permuting:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.rng.permutation(len(ROWS)).tolist())


class Prefetching:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def generator():
    return torch.Generator().manual_seed(1)


LOADERS = {
    "a sampler with NumPy's": lambda: DataLoader(ROWS, 3, sampler=Permuting()),
    "batches as samples": lambda: DataLoader(
        ROWS, batch_size=None, sampler=BatchSampler(RandomSampler(ROWS, generator=generator()), 3, False)
    ),
    "wrapped": lambda: Prefetching(DataLoader(ROWS, 3, shuffle=True, generator=generator())),
    "wrapped, with lasting workers": lambda: Prefetching(
        DataLoader(ROWS, 3, shuffle=True, num_workers=1, persistent_workers=True)
    ),
}


def loop_over(make_loader):
    def loop(at):
        seed(0)
        checkpoints = Checkpointer({"seen": (seen := [])})
        for _, batches in checkpoints.epochs(make_loader(), 3):
            for batch in batches:
                seen.append(batch.tolist())
                at(len(seen))
                checkpoints.step()
        return seen

    return loop


@pytest.mark.parametrize("kind", LOADERS)
def test_the_batches_come_in_the_same_order(tmp_path, kind):
    assert_exact(1, tmp_path, loop_over(LOADERS[kind]), [2, 4, 6, 7])


def test_a_stateful_loader_of_a_stream_without_state_is_warned_of(tmp_path):
    loop = loop_over(lambda: StatefulDataLoader(Stream(), 3))
    assert "IterableDataset with no state_dict()" in warnings_of(1, tmp_path, loop, stop=2)
