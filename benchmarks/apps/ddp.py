"""One DDP loop for all contenders. The benchmark signals and kills its ranks from outside."""

import os

import hydra
from omegaconf import DictConfig

if not os.environ.get("IMPORT_IN_MAIN"):
    import torch  # noqa: F401 (the login node pays for it too, as in most apps)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    from loop import train

    train(cfg)


if __name__ == "__main__":
    main()
