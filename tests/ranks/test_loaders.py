"""Loaders whose order comes from generators and workers that are not in the usual places."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_runtime import Checkpointer
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import loaders, randomness
from support.attempts import assert_exact, warnings_of
from support.training import seed

ROWS = torch.arange(12)


class Permuting:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        yield from self.rng.permutation(len(ROWS)).tolist()


class PermutingByEpoch(Permuting):
    def __init__(self):
        pass

    def set_epoch(self, epoch):
        self.rng = np.random.default_rng(epoch)


class Noisy:
    def __init__(self):
        self.rng = random.Random(0)

    def __getitem__(self, index):
        return index + self.rng.random()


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


def prepared_by_accelerate():
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(DataLoader(ROWS, 3, shuffle=True))


LOADERS = {
    "a sampler with NumPy's": lambda: DataLoader(ROWS, 3, sampler=Permuting()),
    "one that is made late": lambda: DataLoader(Noisy(), 3, sampler=PermutingByEpoch()),
    "Accelerate's": prepared_by_accelerate,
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


def test_a_stateful_loader_shuffles_again_by_its_samplers_first_state(tmp_path):
    def loop(at):
        loader, seen = StatefulDataLoader(ROWS, 2, sampler=Permuting()), []
        checkpoints = Checkpointer({"loader": loader, "seen": seen})
        checkpoints.restore()
        for batch in loader:
            seen.append(batch.tolist())
            at(len(seen))
            checkpoints.step()
        return seen

    assert_exact(1, tmp_path, loop, [3])


def test_a_generator_that_a_sampler_creates_as_it_starts_is_warned_of_and_displaces_no_other(monkeypatch):
    monkeypatch.setattr(warnings, "warn", (told := []).append)
    loader = DataLoader(Noisy(), sampler=Permuting())
    at_start, first = randomness.capture((), loaders.generators(loader)), loader.dataset[0]
    loader.sampler.generator = generator()
    randomness.apply(at_start, (), loaders.generators(loader))
    assert loader.dataset[0] == first
    assert ["in its __init__" in text for text in told] == [True]
