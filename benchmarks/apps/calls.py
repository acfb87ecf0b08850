"""What the calls in a training loop cost, inside real ranks."""

import hydra
import torch
from loop import any_rank, save_and_sync, seconds
from notes import note
from omegaconf import DictConfig

import dist_runtime
from dist_runtime.rank.checkpoint import writers

_CALLS = 200_000


def idle_calls(rt: dist_runtime.Runtime, runs: int) -> None:
    checkpoints = dist_runtime.Checkpointer({}, every_s=3600)
    for _ in range(runs):
        times = {
            "should_stop(step)": seconds(lambda: dist_runtime.should_stop(1), _CALLS),
            "Checkpointer.step()": seconds(checkpoints.step, _CALLS),
            "log_metrics": seconds(lambda: dist_runtime.log_metrics({"loss": 0.5, "lr": 0.1}), _CALLS // 10),
            "flag": any_rank(False) or seconds(lambda: any_rank(False), 1_000),
        }
        if rt.is_main:
            note("turn", times=times)


def saves(runs: int) -> None:
    model = torch.nn.ParameterList(torch.randn(2**22) for _ in range(64))  # 1 GiB
    tensors, spare = list(model.state_dict().values()), [torch.ones_like(each) for each in model]
    checkpoints = dist_runtime.Checkpointer({"model": model}, every_steps=1)
    note("first save", stall_s=seconds(checkpoints.step))
    for _ in range(runs):
        writers.wait_for_all()
        times = {
            "`torch.save` + fsync": seconds(lambda: save_and_sync(model.state_dict())),
            "one copy": seconds(lambda: list(map(torch.Tensor.copy_, spare, tensors))),
            "ours": seconds(checkpoints.step),
        }
        note("turn", times=times)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    rt = dist_runtime.init()
    saves(cfg.runs) if cfg.what == "saves" else idle_calls(rt, cfg.runs)


if __name__ == "__main__":
    main()
