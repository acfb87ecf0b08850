"""One step of DDP on a GPU. The first attempt is then killed."""

import os
import signal

import hydra
import torch
import torch.distributed as dist
from notes import note
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    if cfg.contender == "ours":
        import dist_runtime

        dist_runtime.init()
    else:
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(cfg.width, cfg.width).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(cfg.batch, cfg.width, device="cuda")).sum().backward()
    optimizer.step()
    torch.cuda.synchronize()
    note("first step")
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
