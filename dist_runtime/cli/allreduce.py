"""The app that `dist-sweep doctor` submits: an all-reduce, and then steps until a warning has it requeued."""

import itertools
import os
import socket
import time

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
    checkpoints = dist_runtime.Checkpointer({"total": total})
    saved_step = checkpoints.restore()
    if rt.attempt == 0:
        for _ in itertools.count():
            time.sleep(0.2)
            checkpoints.step()
    if not saved_step:
        raise RuntimeError("the job has started again, but the first attempt has saved nothing")
    hosts = [""] * rt.world_size
    dist.all_gather_object(hosts, socket.gethostname())
    billed = f", billed to {account}" if (account := os.environ.get("SLURM_JOB_ACCOUNT")) else ""
    return f"{rt.world_size} ranks on {', '.join(dict.fromkeys(hosts))} with {dist.get_backend()}{billed}"


if __name__ == "__main__":
    main()
