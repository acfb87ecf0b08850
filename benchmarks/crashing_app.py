"""Trains with DDP, kills its last rank once, and notes the time of that and of the next completed step."""

import os
import signal
import time
from pathlib import Path

import hydra
import torch
from omegaconf import DictConfig

import dist_runtime


@hydra.main(version_base="1.3")
def main(cfg: DictConfig) -> None:
    rt = dist_runtime.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(rt.device))
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoints = dist_runtime.Checkpointer(
        {"model": model, "optimizer": optimizer}, every_steps=5, background=False
    )
    crashed, recovered = Path(cfg.notes, "crashed"), Path(cfg.notes, "recovered")
    is_restarted = crashed.exists()
    for step in range(checkpoints.restore(), 10):
        model(torch.randn(8, 64, device=rt.device)).sum().backward()
        optimizer.step()
        if is_restarted and rt.is_main and not recovered.exists():
            recovered.write_text(str(time.time()))
        if not is_restarted and step == 7 and rt.rank == rt.world_size - 1:
            crashed.write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        checkpoints.step()


if __name__ == "__main__":
    main()
