"""A run that waits for as long as its number says, as for a GPU."""

import json
import time
from pathlib import Path

import hydra
import torch
from notes import note
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    note("began")
    time.sleep(json.loads(Path("lengths.json").read_text())[cfg.x])
    note("ended")
    return float(torch.tensor(cfg.x))


if __name__ == "__main__":
    main()
    note("done")
