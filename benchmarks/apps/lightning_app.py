"""The DDP loop under Lightning, with our callback or with Lightning's own checkpoints."""

import glob
import os
import time

import hydra
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from loop import join
from notes import note
from omegaconf import DictConfig


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, width: int, step_s: float) -> None:
        super().__init__()
        self.net, self._step_s, self._steps = torch.nn.Linear(width, width), step_s, 0

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        time.sleep(self._step_s)
        loss: torch.Tensor = self.net(batch[0]).square().mean()
        return loss

    def on_train_batch_end(self, *_: object) -> None:
        self._steps += 1
        if self._steps == 1:
            note("first step", rank=self.global_rank, pid=os.getpid())
        if self.global_step == 50:
            note("under way")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    join(cfg.contender)
    callback: lightning.Callback
    if cfg.contender == "ours":
        from dist_runtime.integrations.lightning import ResumeCallback

        callback = resume = ResumeCallback(every_steps=cfg.every)
        latest = resume.latest()
    else:
        callback = ModelCheckpoint("checkpoints", every_n_train_steps=cfg.every)
        latest = max(glob.glob("checkpoints/*.ckpt"), key=os.path.getmtime, default=None)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        plugins=[TorchElasticEnvironment()],
        max_epochs=-1,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=cfg.contender != "ours",
        enable_progress_bar=False,
    )
    data = torch.utils.data.TensorDataset(torch.randn(1000 * cfg.batch, cfg.width))
    loader = torch.utils.data.DataLoader(data, batch_size=cfg.batch)
    trainer.fit(Model(cfg.width, cfg.step_s), loader, ckpt_path=latest)


if __name__ == "__main__":
    main()
