"""From every step's checkpoint, a framework's run goes on to the weights of the unbroken one.

Each test tries many set-ups in one world, since a framework takes seconds to import.
"""

import importlib
import os
import shutil
from pathlib import Path

import pytest

from dist_runtime.node.worker_env import ACCELERATE_ON_CPUS
from support.ranks import values_of


def resumes(train, name, at=None, **options):
    """The steps from whose checkpoint the run came out differently, and how many were tried."""
    import torch.distributed as dist

    def run(directory, **saving):
        seen = []
        return train(seen.append, directory=directory, **saving, **options), seen

    weights, steps = run(name, every_steps=1, keep=100)
    wrong, chosen = [], [path for path in sorted(Path(name).iterdir()) if not at or int(path.name[5:]) in at]
    for checkpoint in chosen:
        step = int(checkpoint.name[5:])
        if os.environ["RANK"] == "0":
            shutil.copytree(checkpoint, f"{name}-{step}/{checkpoint.name}")
        if dist.is_initialized():
            dist.barrier()
        if run(f"{name}-{step}") != (weights, [later for later in steps if later > step]):
            wrong.append(step)
    return wrong, len(chosen)


def test_lightning(tmp_path):
    def run():
        os.environ.update(LOCAL_RANK=os.environ["RANK"], TORCHELASTIC_RUN_ID="test")
        from lightning.pytorch.callbacks import GradientAccumulationScheduler
        from lightning.pytorch.plugins import AsyncCheckpointIO
        from torchdata.stateful_dataloader import StatefulDataLoader

        from support.lightning_training import train

        def tried(name, at=None, trainer=(), **options):
            return resumes(
                train, name, at, trainer={"devices": 2, "accelerator": "cpu", **dict(trainer)}, **options
            )

        some = (2, 4, 7)
        steps = {"max_epochs": -1, "max_steps": 10, "val_check_interval": 3, "check_val_every_n_epoch": None}
        found = {
            "plain": tried("plain"),
            "workers": tried("workers", some, loading={"num_workers": 1}),
            "unsharded": tried("unsharded", some, trainer={"use_distributed_sampler": False}),
            "persistent": tried(
                "persistent",
                some,
                noise=0,
                trainer={"use_distributed_sampler": False, "limit_train_batches": 4},
                loading={"num_workers": 1, "persistent_workers": True},
            ),
            "stateful": tried("stateful", some, kind=StatefulDataLoader),
            "jumping": tried(
                "jumping", some, kind=StatefulDataLoader, trainer={"use_distributed_sampler": False}
            ),
            "stream": tried("stream", some, stream=True),
            "stateful stream": tried("stateful-stream", (2, 3, 4, 7), stream=True, kind=StatefulDataLoader),
            "accumulating": tried("accumulating", trainer={"accumulate_grad_batches": 3}),
            "scheduled": tried("scheduled", (5,), callbacks=[GradientAccumulationScheduler({1: 2})]),
            "validating": tried(
                "validating", (2,), validating={"num_workers": 1, "persistent_workers": True}
            ),
            "by steps": tried("steps", (3, 4, 6), trainer=steps),
            "reloading": tried("reloading", some, trainer={"reload_dataloaders_every_n_epochs": 1}),
            "async": tried("async", (2,), trainer={"plugins": [AsyncCheckpointIO()]}),
            "pytorch_lightning": tried("old-name", some, package="pytorch_lightning"),
        }
        usual = {"devices": 2, "accelerator": "cpu"}
        return found, train(trainer=usual, directory="plain") == train(trainer={**usual, "callbacks": []})

    for found, is_as_without_the_callback in values_of(2, tmp_path, run):
        assert {name: wrong for name, (wrong, _) in found.items() if wrong} == {}
        assert [count for _, count in found.values()] == [11, 3, 3, 3, 3, 3, 3, 4, 5, 1, 1, 3, 3, 1, 3]
        assert is_as_without_the_callback


def test_a_fork_inherits_neither_its_sources_thawing_nor_its_pending_stop(tmp_path):
    def run():
        del os.environ["WORLD_SIZE"]
        from support.lightning_training import train

        def stop(module):
            module.trainer.should_stop = True

        def note(module, *_):
            trained.append(module.net[0].weight.requires_grad)

        trained, source = [], {"trainer": {"min_epochs": 3}, "overrides": {"on_train_epoch_end": stop}}
        train(directory="source", every_steps=7, **source)
        frozen = {"on_train_start": lambda module: module.net[0].requires_grad_(False)}
        train(directory="fork", start_from="source", overrides={**frozen, "on_train_batch_end": note})
        return trained

    assert values_of(1, tmp_path, run) == [[False] * 5]


def test_lightnings_recipes_in_one_process(tmp_path):
    def run():
        del os.environ["WORLD_SIZE"]
        import torch
        from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, StochasticWeightAveraging

        from support.lightning_training import train
        from support.training import Samples

        def tried(name, at, make_callback=LambdaCallback, **options):
            return resumes(lambda *a, **k: train(*a, callbacks=[make_callback()], **k), name, at, **options)

        def thaw(module):
            if module.current_epoch == 1:
                module.net[0].requires_grad_(True)
                module.net[2].eval()

        def growing_subset(module):
            chosen = torch.randperm(50)[: 12 + 3 * module.current_epoch].tolist()
            return torch.utils.data.DataLoader(torch.utils.data.Subset(Samples(50, 0), chosen), batch_size=3)

        def decaying_to_the_end(module):
            total = module.trainer.estimated_stepping_batches
            optimizer = torch.optim.SGD(module.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / total)]

        def step_by_hand(module, batch, index):
            module.manual_backward(module.net(batch[0]).square().mean())
            for optimizer in module.optimizers()[: 1 + (index == 3)]:
                optimizer.step()
                optimizer.zero_grad()

        def freezing():
            return LambdaCallback(setup=lambda _, module, stage: module.net[0].requires_grad_(False))

        by_hand = {
            "automatic_optimization": False,
            "training_step": step_by_hand,
            "configure_optimizers": lambda module: [
                torch.optim.SGD(module.net[layer].parameters(), 0.1) for layer in (0, 4)
            ],
        }
        return {
            "thawing": tried("thawing", (2, 6), freezing, overrides={"on_train_epoch_start": thaw}),
            "averaging": tried("averaging", (6, 12), lambda: StochasticWeightAveraging(0.05, 1, 2)),
            "stopping": tried(
                "stopping",
                (10,),
                lambda: EarlyStopping("second_is_worst", patience=1),
                trainer={"min_epochs": 3, "max_epochs": 5},
                overrides={
                    "on_validation_epoch_end": lambda module: module.log(
                        "second_is_worst", 1.0 if module.current_epoch == 1 else -module.current_epoch
                    )
                },
            ),
            "resampling": tried(
                "resampling",
                (6, 10),
                trainer={"reload_dataloaders_every_n_epochs": 2},
                overrides={"train_dataloader": growing_subset, "configure_optimizers": decaying_to_the_end},
            ),
            "drawing": tried("drawing", (2,), overrides={"on_train_start": lambda _: torch.rand(1)}),
            "by hand": tried("by-hand", (2, 6), overrides=by_hand),
        }

    (found,) = values_of(1, tmp_path, run)
    assert {name: wrong for name, (wrong, _) in found.items() if wrong} == {}
    assert [count for _, count in found.values()] == [2, 2, 1, 2, 1, 2]


@pytest.mark.slow
def test_transformers(tmp_path):
    def run():
        os.environ.update(ACCELERATE_ON_CPUS, LOCAL_RANK=os.environ["RANK"], OMP_NUM_THREADS="1")
        from transformers import EarlyStoppingCallback

        from support.transformers_training import train

        def stopping_early(on_step, directory, **saving):
            best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "save_total_limit": 1}
            every = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
            shared = {"output_dir": "best", "save_total_limit": None, "eval_on_start": True}
            callbacks = [EarlyStoppingCallback(3, early_stopping_threshold=10)]
            return train(
                on_step, arguments=best | every | shared, callbacks=callbacks, directory=directory, **saving
            )

        return resumes(train, "plain", (1, 3, 4, 5, 8, 11)), resumes(stopping_early, "early", (4, 5, 7, 8))

    assert values_of(2, tmp_path, run) == [(([], 6), ([], 3))] * 2


def test_transformers_in_one_process(tmp_path):
    def run():
        os.environ.update(OMP_NUM_THREADS="1")
        del os.environ["WORLD_SIZE"]
        from transformers import TrainingArguments

        from support.transformers_training import train

        grouped = {"train_sampling_strategy": "group_by_length"}
        if hasattr(TrainingArguments, "group_by_length"):  # its name in Transformers 4
            grouped = {"group_by_length": True}
        return resumes(train, "plain", (5, 11)), resumes(train, "grouped", (4, 6), arguments=grouped)

    assert values_of(1, tmp_path, run) == [(([], 2), ([], 2))]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_ddp_on_3_ranks(tmp_path, framework):
    def run():
        os.environ.update(ACCELERATE_ON_CPUS, LOCAL_RANK=os.environ["RANK"], OMP_NUM_THREADS="1")
        os.environ.update(TORCHELASTIC_RUN_ID="test")
        train = importlib.import_module(f"support.{framework}_training").train
        options = {
            "lightning": {"trainer": {"devices": 3, "accelerator": "cpu"}},
            "transformers": {"arguments": {"ddp_find_unused_parameters": False}},
        }
        return resumes(train, "plain", (1, 6), **options[framework])

    assert values_of(3, tmp_path, run) == [([], 2)] * 3
