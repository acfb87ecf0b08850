"""A trial of a search: the example's model on the digits, whose steps also wait, as for a GPU."""

import time

import hydra
import torch
from digits import load_data, make_net
from notes import note
from omegaconf import DictConfig
from torch.nn.functional import cross_entropy

import dist_runtime


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> float:
    note("began")
    began = time.monotonic()
    torch.manual_seed(cfg.seed)
    (images, labels), held_out = (data.tensors for data in load_data())
    net, step, loss = make_net(), 0, float("nan")
    optimizer = torch.optim.AdamW(net.parameters(), lr=cfg.lr, weight_decay=cfg.decay)
    for _ in range(cfg.epochs):
        for batch in torch.randperm(len(labels)).split(cfg.batch):
            optimizer.zero_grad()
            cross_entropy(net.train()(images[batch]), labels[batch]).backward()
            optimizer.step()
            step += 1
            time.sleep(max(0, began + step * cfg.step_s - time.monotonic()))
            if dist_runtime.should_stop(step):
                note("ended", loss="nan", steps=step, seconds=time.monotonic() - began)
                return loss
        loss = cross_entropy(net.eval()(held_out[0]), held_out[1]).item()
        dist_runtime.log_metrics({"val/loss": loss})
    note("ended", loss=loss, steps=step, seconds=time.monotonic() - began)
    return loss


if __name__ == "__main__":
    main()
    note("done")
