"""The digits with FSDP2. Each rank saves its own shards, and any number of ranks can load them."""

import hydra
import torch
from digits import accuracy, load_data, make_net
from omegaconf import DictConfig
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import dist_runtime


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float:
    rt = dist_runtime.init()
    torch.manual_seed(cfg.seed)  # the same on every rank: FSDP2 does not broadcast the first weights
    model, mesh = make_net(), init_device_mesh(rt.device.type, (rt.world_size,))
    for part in (model[0], model[-1], model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)
    torch.manual_seed(cfg.seed + rt.rank)

    train_data, validation_data = load_data()
    sampler: DistributedSampler[int] = DistributedSampler(train_data, seed=cfg.seed)
    loader = DataLoader(train_data, batch_size=max(1, cfg.batch_size // rt.world_size), sampler=sampler)

    checkpoints = dist_runtime.Checkpointer({"model": model, "optimizer": optimizer})
    for _epoch, batches in checkpoints.epochs(loader, cfg.epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images.to(rt.device)), labels.to(rt.device))
            loss.backward()
            optimizer.step()
            dist_runtime.log_metrics({"loss": loss})
            checkpoints.step()
    return accuracy(model, validation_data, rt)


if __name__ == "__main__":
    main()
