"""A run that waits for as long as its number says, as for a GPU."""

import time

import hydra
import torch
from lengths import LENGTHS_S
from notes import note
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    note("began")
    time.sleep(LENGTHS_S[cfg.x])
    note("ended")
    return float(torch.tensor(cfg.x))


if __name__ == "__main__":
    main()
    note("done")
