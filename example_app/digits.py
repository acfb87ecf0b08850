"""The data and the model that the examples share: scikit-learn's handwritten digits."""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

import dist_runtime


def load_data() -> tuple[TensorDataset, TensorDataset]:
    """For training, and for validation."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 5 == 0
    train_data = TensorDataset(images[~held_out], labels[~held_out])
    return train_data, TensorDataset(images[held_out], labels[held_out])


def make_net() -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))


@torch.no_grad()
def accuracy(model: nn.Module, data: TensorDataset, rt: dist_runtime.Runtime) -> float:
    images, labels = (tensor[rt.rank :: rt.world_size].to(rt.device) for tensor in data.tensors)
    correct = (model.eval()(images).argmax(dim=1) == labels).sum()
    model.train()
    dist.all_reduce(correct)
    return float(correct) / len(data)
