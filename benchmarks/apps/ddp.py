"""One DDP loop for all contenders. The benchmark signals and kills its ranks from outside."""

import hydra
from loop import train
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    train(cfg)


if __name__ == "__main__":
    main()
