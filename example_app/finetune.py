"""Fine-tune a small pretrained language model with Transformers' Trainer, and return its held-out loss."""

from pathlib import Path
from pydoc_data.topics import topics

import hydra
import torch
from omegaconf import DictConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import dist_runtime
from dist_runtime.integrations.transformers import ResumeCallback


def load_blocks(cfg: DictConfig) -> list[dict[str, torch.Tensor]]:
    text = Path(cfg.text).read_text("utf-8") if cfg.text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(cfg.model)(text, verbose=False, return_tensors="pt").input_ids[0]
    return [{"input_ids": block, "labels": block} for block in tokens.split(cfg.block_size)[:-1]]


@hydra.main(config_path="conf", config_name="finetune", version_base="1.3")
def main(cfg: DictConfig) -> float:
    rt = dist_runtime.init()
    blocks, resume = load_blocks(cfg), ResumeCallback()
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(cfg.model),
        TrainingArguments(rt.output_dir / "trainer", **cfg.trainer),
        train_dataset=blocks[cfg.held_out :],
        eval_dataset=blocks[: cfg.held_out],
        callbacks=[resume],
    )
    trainer.train(resume_from_checkpoint=resume.latest())
    trainer.save_model()
    return float(trainer.evaluate()["eval_loss"])


if __name__ == "__main__":
    main()
