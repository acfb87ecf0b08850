"""What the calls in a training loop cost, inside real ranks."""

import time

import hydra
import torch
from loop import any_rank, save_and_sync, seconds
from notes import note
from omegaconf import DictConfig

import dist_runtime
from dist_runtime.rank.checkpoint import writers

_CALLS = 200_000
_LEAD_STEPS, _STEP_S = 50, 0.2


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


def one_gib() -> torch.nn.ParameterList:
    return torch.nn.ParameterList(torch.randn(2**22, device=dist_runtime.init().device) for _ in range(64))


def copy(spare: list[torch.Tensor], tensors: list[torch.Tensor]) -> None:
    for target, source in zip(spare, tensors, strict=True):
        target.copy_(source, non_blocking=True)
    if tensors[0].is_cuda:
        torch.cuda.synchronize()


def late_first_save() -> None:
    checkpoints = dist_runtime.Checkpointer({"model": one_gib()}, every_steps=_LEAD_STEPS)
    stalls_s = []
    for _ in range(_LEAD_STEPS):
        time.sleep(_STEP_S)
        stalls_s.append(seconds(checkpoints.step))
    note("first save", stall_s=stalls_s[-1], longest_earlier_s=max(stalls_s[:-1]))


def saves(runs: int) -> None:
    model = one_gib()
    tensors = list(model.state_dict().values())
    spare = [torch.ones(each.shape, pin_memory=each.is_cuda) for each in tensors]
    checkpoints = dist_runtime.Checkpointer({"model": model}, every_steps=1)
    note("first save", stall_s=seconds(checkpoints.step))
    for _ in range(runs):
        writers.wait_for_all()
        times = {
            "`torch.save` + fsync": seconds(lambda: save_and_sync(model.state_dict())),
            "one copy": seconds(lambda: copy(spare, tensors)),
            "ours": seconds(checkpoints.step),
        }
        note("turn", times=times)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    rt = dist_runtime.init()
    match cfg.what:
        case "saves":
            saves(cfg.runs)
        case "late_first_save":
            late_first_save()
        case "calls":
            idle_calls(rt, cfg.runs)


if __name__ == "__main__":
    main()
