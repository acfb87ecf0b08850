"""A short run: one forward pass, as in the evaluation of a checkpoint."""

import hydra
import torch
from notes import note
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    result = torch.nn.Linear(64, 64)(torch.full((8, 64), float(cfg.x))).mean().item()
    note("ran")
    return float(result)


if __name__ == "__main__":
    main()
    note("done")
