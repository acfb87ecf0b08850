"""A small training run with everything that a careless resume gets wrong."""

import hashlib
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import dist_runtime
from dist_runtime import Checkpointer
from dist_runtime.compat.torch_versions import dtensor

EPOCHS, BATCHES = 3, 4
STEPS = EPOCHS * BATCHES
FSDP_ON_CPUS = pytest.mark.skipif(torch.__version__ < "2.8", reason="in older releases, FSDP2 needs a GPU")


class Samples(Dataset):
    def __init__(self, size, noise):
        self.points = torch.randn(size, 6, generator=torch.Generator().manual_seed(0))
        self.noise = noise

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        return self.points[index] + self.noise * draw(), index


class Average:
    """A moving average that takes the saved tensor as it comes, on whichever device that is."""

    def __init__(self, like):
        self.value = torch.zeros_like(like)

    def update(self, weights):
        self.value = 0.9 * self.value + 0.1 * weights.detach()

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def draw():
    return random.random() + np.random.rand() + torch.rand(1).item()


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def counter():
    """A model whose bias counts the updates that it has had."""
    model = nn.Linear(1, 1)
    model.weight.data.fill_(1)
    model.bias.data.zero_()
    return model


def saved_steps(folder):
    return sorted(int(path.name[5:14]) for path in folder.glob("step-*"))


def make_net():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.ReLU(), nn.Linear(8, 1))
    net.never_used = nn.Parameter(torch.ones(3))
    return net


def ddp(net):
    return DistributedDataParallel(net, find_unused_parameters=True)


def fsdp(net):
    from torch.distributed._composable.fsdp import fully_shard  # its name before torch 2.6

    del net.never_used
    return fully_shard(net)


def digest(*tensors):
    whole = (tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor for tensor in tensors)
    as_bytes = (tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() for tensor in whole)
    return hashlib.sha256(b"".join(as_bytes)).hexdigest()


def train(on_step=None, *, wrap=ddp, kind=DataLoader, loading=(), noise=0.1, epochs=EPOCHS, **options):
    """Returns a digest of the final weights. `on_step(step, indices)` comes just before each boundary."""
    torch.set_num_threads(1)  # sums differ in the last bits with the number of threads
    rt = dist_runtime.init()
    net = make_net().to(rt.device)
    model = wrap(net)
    seed(rt.rank)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.9)
    data = Samples(3 * BATCHES * rt.world_size, noise)
    loading = dict(loading)
    order = {} if loading.get("shuffle") else {"sampler": DistributedSampler(data)}
    size = 3 * rt.world_size if loading.get("shuffle") else 3
    loader = kind(data, batch_size=size, **order, **loading)

    checkpoints = Checkpointer({"model": model, "optimizer": optimizer, "scheduler": scheduler}, **options)
    for _epoch, batches in checkpoints.epochs(loader, epochs):
        for points, indices in batches:
            points = points.to(rt.device)
            optimizer.zero_grad()
            (model(points) - points[:, :1] * draw()).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if on_step is not None:
                on_step(scheduler.last_epoch, indices.tolist())
            checkpoints.step()
    return digest(*net.state_dict().values())


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-3})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            torch.enable_grad()(closure)()
        self.state["count"] = self.state.get("count", torch.zeros(1)) + 1
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            master = self.state[parameter].setdefault("master", parameter.float())
            parameter.copy_(master.sub_(1e-3 * self.state["count"] * parameter.grad))
