"""The digits with Lightning. `devices` and `num_nodes` are left out, so they follow from the job."""

import hydra
import lightning
import torch
from digits import load_data, make_net
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.loggers import CSVLogger
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader

from dist_runtime.integrations.lightning import ResumeCallback


class Classifier(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.net, self.lr = make_net(), lr

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("loss", loss)  # the callback passes it on to dist-sweep
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.net(images).argmax(dim=1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


@hydra.main(config_path="conf", config_name="train", version_base="1.3")
def main(cfg: DictConfig) -> float:
    lightning.seed_everything(cfg.seed)
    resume = ResumeCallback()
    logger = CSVLogger(HydraConfig.get().runtime.output_dir, version=0)
    trainer = lightning.Trainer(max_epochs=cfg.epochs, callbacks=[resume], logger=logger)

    train_data, validation_data = load_data()
    size = max(1, cfg.batch_size // trainer.world_size)
    loaders = DataLoader(train_data, size, shuffle=True), DataLoader(validation_data, size)
    trainer.fit(Classifier(cfg.lr), *loaders, ckpt_path=resume.latest())
    return float(trainer.callback_metrics["accuracy"])


if __name__ == "__main__":
    main()
