"""How well the runs of train.py or train_fsdp.py classify noisy digits. The grid shares one allocation."""

import hydra
import torch
from digits import accuracy, load_data, make_net
from omegaconf import DictConfig
from torch.utils.data import TensorDataset

import dist_runtime


@hydra.main(config_path="conf", config_name="score", version_base="1.3")
def main(cfg: DictConfig) -> float:
    rt = dist_runtime.init()
    model = make_net().to(rt.device)
    dist_runtime.load_checkpoint(cfg.run, {"model": model})

    images, labels = load_data()[1].tensors
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return accuracy(model, TensorDataset(images + cfg.noise * noise, labels), rt)


if __name__ == "__main__":
    main()
