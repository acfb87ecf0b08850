"""Optimizers that `load_state_dict` alone would not bring back as they were."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from dist_runtime import Checkpointer, init
from dist_runtime.rank.checkpoint import optimizers
from support.attempts import assert_exact, attempt, warnings_of
from support.training import WithMasterWeights, digest, seed

BOTH_WAYS = pytest.mark.parametrize("per_rank", [(), ["optimizer"]], ids=["shared", "per rank"])


def built(dtype=torch.float32):
    init()
    seed(0)
    return nn.Linear(4, 4, dtype=dtype)


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(4).to(model.weight.dtype)).square().sum().backward()
    optimizer.step()


@BOTH_WAYS
def test_master_weights_and_state_of_no_parameter(tmp_path, per_rank):
    def loop(at):
        optimizer = WithMasterWeights((model := built(torch.bfloat16)).parameters())
        for step in Checkpointer({"model": model, "optimizer": optimizer}, per_rank=per_rank).steps(8):
            train(model, optimizer)
            at(step)
        return digest(optimizer.state[model.weight]["master"].float())

    assert_exact(2, tmp_path, loop, [3])


def test_a_fork_in_another_dtype_gets_its_state_in_that_dtype(tmp_path):
    def loop(_at):
        for dtype, start_from in ((torch.float32, None), (torch.bfloat16, tmp_path / str(torch.float32))):
            optimizer = torch.optim.Adam((model := built(dtype)).parameters())
            state, folder = {"model": model, "optimizer": optimizer}, tmp_path / str(dtype)
            for _ in Checkpointer(state, directory=folder, start_from=start_from).steps(
                3 if start_from else 2
            ):
                train(model, optimizer)
        return optimizer.state[model.weight]["exp_avg"].dtype

    assert attempt(1, tmp_path, loop)[0].value == torch.bfloat16


DECAYS = {
    "the tensor in place": lambda rate, _group, _step: rate.mul_(0.5),
    "through the group": lambda _rate, group, step: group.update(lr=0.1 / (1 + step)),
    "from the tensor as a base": lambda rate, group, step: group.update(lr=rate / (1 + step)),
}


@BOTH_WAYS
@pytest.mark.parametrize("decay", DECAYS)
def test_references_to_a_group_and_its_rate_still_serve(tmp_path, per_rank, decay):
    def loop(at):
        model, rate = built(), torch.tensor(0.1)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate, foreach=False)
        (group,) = optimizer.param_groups
        for step in Checkpointer({"model": model, "optimizer": optimizer}, per_rank=per_rank).steps(8):
            train(model, optimizer)
            DECAYS[decay](rate, group, step)
            at(step)
        return digest(model.weight)

    assert_exact(1, tmp_path, loop, [2, 4])


@BOTH_WAYS
@pytest.mark.skipif(torch.__version__ < (2, 6), reason="betas must be numbers")
def test_references_to_tensor_betas_still_serve_in_a_resumed_epoch(tmp_path, per_rank):
    def loop(at):
        model, betas = built(), (torch.tensor(0.9), torch.tensor(0.99))
        optimizer = torch.optim.Adam(model.parameters(), betas=betas, foreach=False)
        checkpoints = Checkpointer({"model": model, "optimizer": optimizer}, per_rank=per_rank)
        for epoch, batches in checkpoints.epochs(DataLoader(range(3)), 3):
            betas[0].mul_(0.5)
            for batch in batches:
                train(model, optimizer)
                at((epoch, batch.item()))
                checkpoints.step()
        return digest(model.weight)

    assert_exact(1, tmp_path, loop, [(1, 1)])


def test_a_tensor_rate_decays_once_in_a_resumed_epoch(tmp_path):
    def loop(at):
        optimizer = torch.optim.Adam((model := built()).parameters(), lr=torch.tensor(1.0), foreach=False)
        checkpoints = Checkpointer({"model": model, "optimizer": optimizer})
        for epoch, batches in checkpoints.epochs(DataLoader(range(3)), 3):
            optimizer.param_groups[0]["lr"] *= 0.5
            for batch in batches:
                at((epoch, batch.item()))
                checkpoints.step()
        return optimizer.param_groups[0]["lr"].item()

    assert assert_exact(1, tmp_path, loop, [(1, 1)]) == [0.125]


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()


def test_a_wrapper_that_hides_its_inner_optimizer_is_warned_of_with_a_cure_that_works(tmp_path):
    def loop(at, with_base=True):
        optimizer = Wrapper((model := built()).parameters())
        state = {"model": model, "optimizer": optimizer} | ({"base": optimizer.base} if with_base else {})
        for step in Checkpointer(state).steps(5):
            train(model, optimizer)
            at(step)
        return digest(model.weight)

    assert "Add its .base" in warnings_of(1, tmp_path / "without", lambda at: loop(at, with_base=False))
    assert_exact(1, tmp_path, loop, [2])


def test_a_group_for_a_layer_that_has_replaced_another_is_warned_of(tmp_path):
    def loop(_at):
        optimizer = torch.optim.SGD((model := nn.Sequential(built())).parameters())
        for _ in Checkpointer({"model": model, "optimizer": optimizer}).steps(1):
            model[0] = nn.Linear(4, 5)
            optimizer.add_param_group({"params": model.parameters()})

    assert "have replaced some of its own" in warnings_of(1, tmp_path, loop)


class Sharing(Wrapper):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.state = self.base.state


class WithItsOwnForm(Wrapper):
    def state_dict(self):
        return {"inner": [self.base.state_dict()]}

    def load_state_dict(self, saved):
        self.base.load_state_dict(saved["inner"][0])


def zero_with_a_tensor_rate(parameters):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=torch.tensor(0.1), foreach=False)


@pytest.mark.parametrize("kind", [Sharing, WithItsOwnForm, zero_with_a_tensor_rate])
def test_a_wrapper_that_saves_its_inner_optimizer(tmp_path, kind):
    def loop(at):
        optimizer = kind((model := built()).parameters())
        rate = torch.as_tensor(optimizer.param_groups[0]["lr"])
        for step in Checkpointer({"model": model, "optimizer": optimizer}).steps(5):
            train(model, optimizer)
            rate.mul_(0.5)
            at(step)
        return digest(model.weight)

    assert_exact(2, tmp_path, loop, [2])


def test_a_frameworks_load_by_keyword_and_by_name_keeps_master_weights():
    optimizer = WithMasterWeights((model := nn.Linear(4, 4, dtype=torch.bfloat16)).parameters())
    train(model, optimizer)
    master = optimizer.state[model.weight]["master"].clone()
    names = dict(model.named_parameters())
    saved = {  # as torch's get_optimizer_state_dict has it
        "state": {name: dict(optimizer.state[each]) for name, each in names.items()},
        "param_groups": [{"lr": 1e-3, "params": list(names)}],
    }
    with optimizers.loading_with(optimizer, optimizers.notes_on(optimizer)):
        optimizer.load_state_dict(state_dict=saved)
    torch.testing.assert_close(optimizer.state[model.weight]["master"], master, rtol=0, atol=0)
    assert "load_state_dict" not in vars(optimizer)
