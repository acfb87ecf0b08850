"""A small Lightning run with everything that Lightning's own resume gets wrong."""

import importlib

import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, IterableDataset

from dist_runtime.integrations.lightning import ResumeCallback
from dist_runtime.rank.checkpoint import trainings
from support.training import BATCHES, EPOCHS, Samples, digest, draw, make_net, seed


class Stream(IterableDataset):
    """It has no length, and its state differs by rank."""

    def __init__(self, rank):
        self.samples, self.rank, self.position, self.start = Samples(100, 0.1), rank, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        while self.position < 3 * BATCHES:
            self.position += 1
            yield self.samples[50 * self.rank + self.position]

    def state_dict(self):
        return {"position": self.position, "rank": self.rank}

    def load_state_dict(self, state):
        self.start, self.rank = state["position"], state["rank"]


def train(
    on_step=None,
    *,
    package="lightning",
    kind=DataLoader,
    loading=(),
    validating=(),
    callbacks=(),
    is_new_attempt=True,
    noise=0.1,
    stream=False,
    lr=0.01,
    trainer=(),
    restores_late=False,
    validates_after=False,
    overrides=(),
    **options,
):
    """Returns a digest of the final weights and learning rate. `on_step(step)` comes in each batch."""
    pl = importlib.import_module(package)

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_net()
            del self.net.never_used
            self.save_hyperparameters({"cfg": OmegaConf.create({"lr": 0.01})})

        def setup(self, stage):
            seed(self.global_rank)

        def training_step(self, batch, _index):
            if on_step is not None:
                on_step(self.global_step + 1)
            return (self.net(batch[0]) - batch[0][:, :1] * draw()).square().mean()

        def validation_step(self, _batch, _index):
            self.log("rises", self.global_step + draw(), sync_dist=True)
            self.log("learning_rate", self.trainer.optimizers[0].param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=lr)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "rises"}}

        def train_dataloader(self):
            if stream:
                return kind(Stream(self.global_rank), batch_size=3)
            data = Samples(3 * BATCHES * self.trainer.world_size, noise)
            return kind(data, batch_size=3, shuffle=True, **dict(loading))

        def val_dataloader(self):
            return DataLoader(Samples(4, 0), batch_size=2, **dict(validating))

    if is_new_attempt:
        trainings.forget()
    torch.set_num_threads(1)
    resume, model = ResumeCallback(**options), type("Model", (Model,), dict(overrides))()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    fitter = pl.Trainer(**{"max_epochs": EPOCHS, "callbacks": [resume, *callbacks], **quiet, **dict(trainer)})
    if restores_late:
        late = {"restore_checkpoint_after_setup": True}  # as FSDPStrategy does
        fitter.strategy.__class__ = type("Late", (type(fitter.strategy),), late)
    fitter.fit(model, ckpt_path=resume.latest())
    if validates_after:
        model.validation_step = lambda *_: model.log("afterwards", 1.0)
        fitter.validate(model, verbose=False)
    return digest(*model.state_dict().values(), torch.tensor(fitter.optimizers[0].param_groups[0]["lr"]))
