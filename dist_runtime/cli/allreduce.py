"""The app that `dist-sweep doctor` submits."""

import socket

import hydra
import torch
import torch.distributed as dist
from omegaconf import DictConfig

import dist_runtime


@hydra.main(config_path=None, version_base="1.3")
def main(_config: DictConfig) -> str:
    rt = dist_runtime.init(timeout_s=120)
    total = torch.tensor([rt.rank + 1.0], device=rt.device)
    dist.all_reduce(total)
    if total.item() != rt.world_size * (rt.world_size + 1) / 2:
        raise ArithmeticError(f"{rt.world_size} ranks summed their numbers to {total.item()}")
    hosts = [""] * rt.world_size
    dist.all_gather_object(hosts, socket.gethostname())
    return f"{rt.world_size} ranks on {', '.join(dict.fromkeys(hosts))} with {dist.get_backend()}"


if __name__ == "__main__":
    main()
