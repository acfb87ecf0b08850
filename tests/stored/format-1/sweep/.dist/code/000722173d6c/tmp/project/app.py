import os

import hydra
import torch

import dist_runtime


@hydra.main(version_base="1.3")
def main(cfg):
    rt = dist_runtime.init()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    loader = torch.utils.data.DataLoader(torch.arange(8.0).view(4, 2), shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    checkpoints = dist_runtime.Checkpointer(state, every_steps=5, background=False)
    print("from step", checkpoints.restore())
    for _, batches in checkpoints.epochs(loader, 2):
        for batch in batches:
            optimizer.zero_grad()
            (model(batch) * torch.rand(1)).sum().backward()
            optimizer.step()
            scheduler.step()
            if cfg.fails and scheduler.last_epoch == 7 and rt.rank == 1 and "MENDED" not in os.environ:
                raise ValueError("bad batch")
            checkpoints.step()
    return model.module.weight[0].tolist()


if __name__ == "__main__":
    main()
