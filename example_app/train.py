"""Classify scikit-learn's handwritten digits with DistributedDataParallel, resumably."""

import logging

import hydra
import torch
from digits import accuracy, load_data, make_net
from omegaconf import DictConfig
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import dist_runtime

log = logging.getLogger(__name__)


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float:
    rt = dist_runtime.init()
    torch.manual_seed(cfg.seed + rt.rank)

    train_data, validation_data = load_data()
    sampler: DistributedSampler[int] = DistributedSampler(train_data, seed=cfg.seed)
    loader = DataLoader(train_data, batch_size=max(1, cfg.batch_size // rt.world_size), sampler=sampler)

    net = make_net().to(rt.device)
    model = DistributedDataParallel(net)
    optimizer = torch.optim.AdamW(model.parameters(), lr=cfg.lr)

    checkpoints = dist_runtime.Checkpointer({"model": model, "optimizer": optimizer})
    for _epoch, batches in checkpoints.epochs(loader, cfg.epochs):  # goes on where the last attempt stopped
        for images, labels in batches:
            loss = nn.functional.cross_entropy(model(images.to(rt.device)), labels.to(rt.device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            dist_runtime.log_metrics({"loss": loss})  # for dist-sweep; it does not wait for the GPU
            checkpoints.step()  # saves when due; saves and leaves when SLURM wants the nodes
        dist_runtime.log_metrics({"val/accuracy": accuracy(net, validation_data, rt)})

    result = accuracy(net, validation_data, rt)
    log.info("lr=%g on %d ranks: validation accuracy %.4f", cfg.lr, rt.world_size, result)
    return result


if __name__ == "__main__":
    main()
