"""Small trainings that use what only a real GPU has: cuDNN, fused kernels, mixed precision and CUDA graphs.

Each returns the state for a `Checkpointer`, and the function that takes one step.
"""

import os

import torch
from torch import nn

import dist_runtime
from support.training import digest

STEPS = 8


def _stepping(model, forward, optimizer, shape, dtype=torch.bfloat16):
    def step():
        with torch.autocast("cuda", dtype, cache_enabled=False):
            loss = forward(torch.randn(shape, device="cuda")).float().sub(1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return {"model": model, "optimizer": optimizer}, step


def _mlp():
    return nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.3), nn.GELU(), nn.Linear(64, 64)).cuda()


def convolutions_in_fp16():
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Dropout2d(0.2), nn.ReLU(), nn.Conv2d(16, 8, 3)
    model = nn.Sequential(*layers).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    scaler = torch.amp.GradScaler(init_scale=2.0**20, growth_interval=2)  # it skips some of the steps
    noise = torch.Generator("cuda").manual_seed(1)

    def step():
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.randn(4, 8, 16, 16, device="cuda", generator=noise)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return {"model": model, "optimizer": optimizer, "scaler": scaler, "noise": noise}, step


def attention_with_recomputation():
    model = nn.TransformerEncoderLayer(128, 2, 128, dropout=0.2, batch_first=True).cuda()

    def forward(batch):
        return torch.utils.checkpoint.checkpoint(model, batch, use_reentrant=False)

    return _stepping(model, forward, torch.optim.AdamW(model.parameters(), capturable=True), (4, 32, 128))


def _recurrent(dropout):
    model = nn.LSTM(16, 16, num_layers=2, dropout=dropout).cuda()
    return _stepping(model, lambda batch: model(batch)[0], torch.optim.Adam(model.parameters()), (5, 4, 16))


def lstm():
    return _recurrent(dropout=0)


def lstm_with_dropout():
    return _recurrent(dropout=0.3)


def graphed_callable():
    model = _mlp()
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        graphed = torch.cuda.make_graphed_callables(model, (torch.zeros(8, 64, device="cuda"),))
    return _stepping(model, graphed, torch.optim.AdamW(model.parameters()), (8, 64))


def compiled_into_graphs():
    model = torch.compile(_mlp(), mode="reduce-overhead")
    return _stepping(model, model, torch.optim.AdamW(model.parameters()), (8, 64))


def ddp_with_bucket_views():
    model = nn.parallel.DistributedDataParallel(_mlp(), gradient_as_bucket_view=True)
    return _stepping(model, model, torch.optim.AdamW(model.parameters(), fused=True), (8, 64))


def _sharded(**options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = _mlp()
    for module in (model[0], model[3], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32), **options)
    return _stepping(model, model, torch.optim.AdamW(model.parameters()), (8, 64))


def fsdp_in_bf16():
    return _sharded()


def fsdp_offloaded():
    from torch.distributed.fsdp import CPUOffloadPolicy

    return _sharded(offload_policy=CPUOffloadPolicy())


def train(workload, **options):
    """Returns the first step that it took, and a digest of this rank's final weights."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    rt = dist_runtime.init()
    torch.manual_seed(0)
    state, step = workload()
    torch.manual_seed(rt.rank)
    checkpoints = dist_runtime.Checkpointer(state, **options)
    first = checkpoints.restore()
    for _ in range(first, STEPS):
        dist_runtime.log_metrics({"loss": step()})
        checkpoints.step()
    weights = state["model"].state_dict().values()
    return first, digest(*(each.to_local() if hasattr(each, "to_local") else each for each in weights))
