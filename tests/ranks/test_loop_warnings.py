"""What cannot be made exact is warned of in the first attempt, and what can is not."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.data import DataLoader

from dist_runtime import Checkpointer, init
from support.attempts import assert_exact, warnings_of
from support.loops import prefetched
from support.training import counter


def in_a_thread(batches):
    batches = iter(batches)
    with ThreadPoolExecutor(1) as pool:
        while (batch := pool.submit(next, batches, None).result()) is not None:
            yield batch


def in_pairs(batches):
    batches = iter(batches)
    return (first + next(batches, 0) for first in batches)


def over(wrap, loader):
    def loop(at):
        checkpoints = Checkpointer({"model": (model := counter())})
        for _, batches in checkpoints.epochs(loader, 2):
            for batch in wrap(batches):
                model.bias.data += batch
                at(model.bias.item())
                checkpoints.step()
        return model.bias.item()

    return loop


@pytest.mark.parametrize(("wrap", "size"), [(prefetched, 8), (prefetched, 3), (list, 8), (in_a_thread, 8)])
def test_a_look_ahead(tmp_path, wrap, size):
    assert (
        warnings_of(1, tmp_path, over(wrap, DataLoader(range(size)))).count("Put the prefetching around") == 1
    )


@pytest.mark.parametrize("size", [3, 8])
def test_a_step_of_several_batches_is_no_look_ahead(tmp_path, size):
    assert_exact(1, tmp_path, over(in_pairs, DataLoader(range(size))), [1])


def test_the_cure_for_a_look_ahead_works(tmp_path):
    class Prefetcher:
        def __iter__(self):
            return prefetched(DataLoader(range(8)))

    assert assert_exact(1, tmp_path, over(iter, Prefetcher()), [3]) == [56]


def test_loaders_of_unequal_length(tmp_path):
    def loop(at):
        return over(iter, DataLoader(range(3 + init().rank)))(at)

    assert "unequal numbers of steps" in warnings_of(2, tmp_path, loop)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda model, _: model.add_module("head", nn.Linear(1, 1)),
            "'model' has gained, lost or reshaped head.bias",
        ),
        (lambda model, _: prune.identity(model, "weight"), "'model' has gained, lost or reshaped weight"),
        (
            lambda _, optimizer: optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))}),
            "'optimizer' has a new group, with parameters that no entry holds",
        ),
    ],
)
def test_what_will_not_load_shows_at_the_first_save(tmp_path, change, words):
    def loop(_at):
        model = counter()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        checkpoints = Checkpointer({"model": model, "optimizer": optimizer}, every_steps=1)
        checkpoints.restore()
        change(model, optimizer)
        checkpoints.step()

    assert words in warnings_of(1, tmp_path, loop)


def test_two_steps_in_a_turn_of_steps(tmp_path):
    def loop(_at):
        checkpoints = Checkpointer({})
        for _ in checkpoints.steps(4):
            checkpoints.step()
            checkpoints.step()

    assert "more than once" in warnings_of(1, tmp_path, loop)


@pytest.mark.parametrize("words", ["Leave static_graph off", "a communication hook that has state"])
def test_a_ddp_on_3_ranks_whose_order_cannot_be_replayed(tmp_path, words):
    def loop(_at):
        init()
        model = DistributedDataParallel(counter(), static_graph="static" in words)
        if "hook" in words:
            from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

            model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
        for _ in Checkpointer({"model": model}).steps(1):
            model(torch.ones(1)).backward()

    warned = warnings_of(3, tmp_path, loop)
    assert words in warned
    assert ("as PowerSGD's does" in warned) == ("hook" in words)
