"""The training loop, and what each contender's user writes around it."""

import itertools
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from notes import note
from omegaconf import DictConfig


def join(contender: str) -> None:
    if contender == "ours":
        import dist_runtime

        dist_runtime.init()
        return
    if contender == "stock":
        import submitit

        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        dist.init_process_group("gloo")
        return
    # torchrun's store outlives a restart, and the new ranks would read the old ones' addresses.
    store, rank, size = next(dist.rendezvous("env://"))
    life = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=life, rank=rank, world_size=size)


class HandWritten:
    """Rank 0 saves, and renames the file into place. A signal is agreed on by a flag in an all-reduce."""

    def __init__(self, state: dict[str, Any], every_steps: int, polls_flag: bool) -> None:
        self._state, self._every_steps, self._polls_flag = state, every_steps, polls_flag
        self._steps, self._was_signalled = 0, False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "_was_signalled", True))

    def restore(self) -> int:
        if Path("checkpoint.pt").exists():
            self._steps, saved = torch.load("checkpoint.pt")
            for name, part in self._state.items():
                part.load_state_dict(saved[name])
        return self._steps

    def step(self) -> None:
        self._steps += 1
        must_stop = self._polls_flag and any_rank(self._was_signalled)
        if must_stop or self._steps % self._every_steps == 0:
            self.save()
        if must_stop:
            sys.exit(1)

    def save(self) -> None:
        if dist.get_rank() == 0:
            save_and_sync((self._steps, {name: part.state_dict() for name, part in self._state.items()}))


def any_rank(flag: bool) -> bool:
    total = torch.tensor(int(flag))
    dist.all_reduce(total)
    return bool(total)


def save_and_sync(value: object) -> None:
    with open("checkpoint.draft", "wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace("checkpoint.draft", "checkpoint.pt")


def seconds(action: Callable[[], object], times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        action()
    return (time.perf_counter() - started) / times


def train(cfg: DictConfig) -> None:
    join(cfg.contender)
    is_main, inputs, step_s = dist.get_rank() == 0, torch.randn(cfg.batch, cfg.width), cfg.step_s
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(cfg.width, cfg.width))
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    if frozen_mib := cfg.get("frozen_mib"):
        state["frozen"] = torch.nn.ParameterList(torch.randn(2**18) for _ in range(frozen_mib))
    checkpoints: Any
    if cfg.contender == "ours":
        import dist_runtime

        checkpoints = dist_runtime.Checkpointer(state, every_steps=cfg.every)
    else:
        # Where steps are timed it does without the flag, so that we are held against a bare loop.
        checkpoints = HandWritten(state, cfg.every, polls_flag=not cfg.timed_steps)

    def compute() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        time.sleep(step_s)
        optimizer.step()

    def whole_step() -> None:
        compute()
        checkpoints.step()

    first = checkpoints.restore()
    compute()
    dist.barrier()
    note("first step", rank=dist.get_rank(), pid=os.getpid())
    checkpoints.step()
    if first == 0 and cfg.timed_steps:
        durations = [seconds(whole_step) for _ in range(cfg.timed_steps)]
        write_s = seconds(checkpoints.save)
        dist.barrier()
        if is_main:
            note("timed", step_s=statistics.median(durations), write_s=write_s)
    for step in itertools.count(first + 2):
        compute_s = seconds(compute)
        stall_s = seconds(checkpoints.step)
        if is_main and frozen_mib:
            note("step", step=step, compute_s=compute_s, stall_s=stall_s)
