"""A small run of Transformers' Trainer, with dropout, shuffling, accumulation and evaluations."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from dist_runtime.integrations.transformers import ResumeCallback
from dist_runtime.rank.checkpoint import trainings
from support.training import BATCHES, EPOCHS, digest


def train(on_step=None, *, arguments=(), callbacks=(), is_new_attempt=True, optimizer=None, **options):
    """Returns a digest of the final weights. `on_step(step)` comes in each step."""

    class Observer(TrainerCallback):
        def on_optimizer_step(self, _args, state, _control, **_):
            if on_step is not None:
                on_step(state.global_step + 1)

    if is_new_attempt:
        trainings.forget()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    optimizers = optimizer and optimizer(model), None
    usual = {"output_dir": "trainer", "num_train_epochs": EPOCHS, "learning_rate": 0.01, "disable_tqdm": True}
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    usual |= {"report_to": []}  # before 5.0, the default is every tracker that is installed
    args = TrainingArguments(
        **{**usual, "save_strategy": "no", "dataloader_pin_memory": False, **dict(arguments)}
    )
    data = [
        {"input_ids": row, "labels": row} for row in torch.randint(16, (4 * BATCHES * args.world_size, 8))
    ]
    resume = ResumeCallback(**options)
    trainer = Trainer(
        model,
        args,
        train_dataset=data,
        eval_dataset=data[:2],
        callbacks=[resume, Observer(), *callbacks],
        optimizers=optimizers,
    )
    trainer.train(resume_from_checkpoint=resume.latest())
    return digest(*model.state_dict().values())
