import hydra
import torch

import dist_runtime


@hydra.main(version_base="1.3")
def main(cfg):
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr, momentum=0.5)
    checkpoints = dist_runtime.Checkpointer({"model": model, "optimizer": optimizer}, keep=1)
    for step in checkpoints.steps(cfg.steps):
        optimizer.zero_grad()
        loss = model(torch.ones(2)).square().sum()
        loss.backward()
        optimizer.step()
        checkpoints.step()
        dist_runtime.log_metrics({"loss": loss})
        if step == 1 and cfg.lr == 0.1:
            checkpoints.save(name="best")
    return {"bias": model.bias.item()}


if __name__ == "__main__":
    main()
