"""What the callbacks do with the checkpoints that they find. Each framework is imported once."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

from dist_runtime import load_results
from dist_runtime.errors import CheckpointError
from dist_runtime.protocol import progress
from dist_runtime.rank import warnings
from dist_runtime.rank.checkpoint import trainings
from support import ROOT, slow
from support.ranks import values_of
from support.training import WithMasterWeights, saved_steps


def only_whole_checkpoints_are_resumed_and_none_is_ignored(support):
    latest = support.ResumeCallback().latest
    assert latest() is None
    weights = support.train(every_steps=4)
    newest = Path(latest())
    shutil.copytree(newest.parent, "checkpoints/.draft-killed")
    assert (latest(), newest.parent.name) == (str(newest), "step-000000008")

    os.truncate(newest if newest.is_file() else newest / "optimizer.pt", 10)
    assert Path(latest()).parent.name == "step-000000004"
    assert support.train(every_steps=4) == weights
    assert [name[:8] for name in sorted(os.listdir("checkpoints"))] == ["damaged-", "step-000", "step-000"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support.ResumeCallback, "latest", lambda _: None)
        with pytest.raises(CheckpointError, match=r"at step 0, but it holds step-000000008. Pass .*latest"):
            support.train()
    for manifest in Path("checkpoints").glob("*/manifest.json"):
        manifest.unlink()
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* can be read"):
        latest()


def a_second_training_needs_its_own_folder_and_counts_on(support):
    support.train(directory="first", every_steps=4)
    with pytest.raises(CheckpointError, match="Give each its own"):
        support.train(directory="first", is_new_attempt=False)
    told = []
    support.train(lambda _: told.append(progress.own.step), directory="second", is_new_attempt=False)
    assert (told, progress.own.step) == (list(range(12, 24)), 24)
    support.train(directory="second")  # a later attempt, which skips the first
    assert progress.own.step == 24


def stored_checkpoints_resume(support, framework):
    steps = []
    shutil.copytree(ROOT / "tests/stored/format-1/frameworks" / framework, "stored")
    support.train(steps.append, directory="stored")
    assert steps == [11, 12]


def master_weights_are_not_rounded(support, framework):
    def optimizer(model):
        return WithMasterWeights(model.bfloat16().parameters())

    options = {"optimizer": optimizer}
    if framework == "lightning":
        options = {"overrides": {"configure_optimizers": optimizer}, "trainer": {"precision": "bf16-true"}}
        options["overrides"]["validation_step"] = lambda *_: None
    steps = []
    unbroken = support.train(directory="master", every_steps=7, **options)
    assert support.train(steps.append, directory="master", **options) == unbroken
    assert steps[0] == 8


def lightnings_best_model_outlasts_a_new_logger_version(support):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger

    def best():
        keeper = ModelCheckpoint(monitor="rises")
        trainer = {"logger": CSVLogger("."), "enable_checkpointing": True}
        support.train(directory="best", every_steps=5, callbacks=[keeper], trainer=trainer)
        return os.path.relpath(keeper.best_model_path)

    assert best() == best() == "lightning_logs/version_0/checkpoints/epoch=0-step=4.ckpt"


def a_forgotten_latest_is_warned_of(support):
    told = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(support.ResumeCallback, "latest", lambda _: None)
        patch.setattr(warnings, "warn", told.append)
        support.train(directory="forgotten")
    assert ["has not asked for its latest()" in text for text in told] == [True]


def what_transformers_cannot_resume_is_warned_of(support):
    from transformers import EarlyStoppingCallback

    class Patient(EarlyStoppingCallback):
        def __init__(self):
            super().__init__(100)

    told = []
    arguments = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "num_train_epochs": 1}
    arguments |= {"metric_for_best_model": "loss", "load_best_model_at_end": True, "save_strategy": "epoch"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(warnings, "warn", told.append)
        patch.setattr(support.ResumeCallback, "on_init_end", lambda *_, **__: None)  # as with add_callback()
        support.train(directory="warned", arguments=arguments, callbacks=[Patient()])
    for text, words in zip(told, ["persistent_workers", "add_callback", "makes Patient anew"], strict=True):
        assert words in text


def lightnings_metrics_and_logs_are_those_of_an_unbroken_run(support):
    import lightning
    import torch
    import torchmetrics
    from lightning.pytorch.loggers import CSVLogger

    class Model(lightning.LightningModule):
        def __init__(self, fails_at):
            super().__init__()
            self.weight, self.fails_at = torch.nn.Parameter(torch.zeros(())), fails_at
            self.best, self.mean = torchmetrics.MaxMetric(), torchmetrics.MeanMetric()

        def on_train_start(self):
            self.best.reset()

        def training_step(self, _batch, _index):
            assert self.global_step != self.fails_at, "interrupted"
            self.best.update(-self.global_step)
            self.mean.update(self.global_step)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log("square", float(self.global_step**2), on_step=True, on_epoch=True, batch_size=1)
            return self.weight.square()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(folder, fails_at=None):
        trainings.forget()
        resume, model = support.ResumeCallback(every_steps=3, directory=f"{folder}/saved"), Model(fails_at)
        options = {"logger": CSVLogger(folder, version=0), "log_every_n_steps": 1, "max_epochs": 3}
        trainer = lightning.Trainer(callbacks=[resume], enable_checkpointing=False, **options)
        trainer.fit(model, torch.utils.data.DataLoader(range(4)), ckpt_path=resume.latest())
        return model.best.compute().item(), Path(folder, "lightning_logs/version_0/metrics.csv").read_text()

    for step in (4, 7):
        with pytest.raises(AssertionError, match="interrupted"):
            fit("broken", step)
    best, history = fit("unbroken")
    assert fit("broken") == (0, history) == (best, history)


@pytest.mark.parametrize("framework", [slow("lightning"), "transformers"])
def test_the_checkpoints_that_a_callback_finds(tmp_path, framework):
    def run():
        del os.environ["RANK"]
        support = importlib.import_module(f"support.{framework}_training")
        a_forgotten_latest_is_warned_of(support)
        only_whole_checkpoints_are_resumed_and_none_is_ignored(support)
        a_second_training_needs_its_own_folder_and_counts_on(support)
        master_weights_are_not_rounded(support, framework)
        # Transformers 4 does not read what Transformers 5 has written.
        if not importlib.import_module(framework).__version__.startswith("4."):
            stored_checkpoints_resume(support, framework)
        if framework == "lightning":
            lightnings_best_model_outlasts_a_new_logger_version(support)
            lightnings_metrics_and_logs_are_those_of_an_unbroken_run(support)
        else:
            what_transformers_cannot_resume_is_warned_of(support)

    values_of(1, tmp_path, run)


@pytest.mark.parametrize("framework", ["lightning", slow("transformers")])
def test_a_fork_has_its_own_learning_rate_and_what_the_trainer_logs_is_passed_on(tmp_path, framework):
    def train(rate, **options):
        if framework == "lightning":
            from support import lightning_training

            lightning_training.train(
                lr=rate, every_steps=8, restores_late=True, validates_after=True, **options
            )
        else:
            from support import transformers_training

            arguments = {"learning_rate": rate, "logging_steps": 1}
            transformers_training.train(arguments=arguments, every_steps=8, **options)

    def rates(name, rate, **options):
        (tmp_path / name).mkdir()
        values_of(1, tmp_path / name, lambda: train(rate, **options))
        rows = load_results(tmp_path / name, history=True)
        return {row["step"]: row["learning_rate"] for row in rows if "learning_rate" in row}

    source, forked = rates("source", 0.01), rates("fork", 0.03, start_from=tmp_path / "source")
    assert min(source) < 8 < min(forked)
    assert forked == pytest.approx({step: 3 * rate for step, rate in source.items() if step > 8})
    assert saved_steps(tmp_path / "source/checkpoints") == [8]
    assert ("afterwards" in load_results(tmp_path / "fork")[0]) == (framework == "lightning")
