"""Saving from GPUs and restoring to them, in worlds with no supervisor."""

import os
import re
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from dist_runtime import Checkpointer, init
from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import writers
from dist_runtime.record import results
from dist_runtime.worker.failures import describe_failure
from support import slow, snapshots, training
from support.ranks import run_ranks, values_of
from support.training import Average

pytestmark = pytest.mark.usefixtures("stand_in")

MIB = 2**20


@pytest.mark.parametrize("per_rank", [["stage"], ["stage", "optimizer"]], ids=["stage", "optimizer too"])
@pytest.mark.parametrize("background", [True, False])
def test_what_was_on_a_gpu_comes_back_on_the_ranks_own(tmp_path, background, per_rank):
    def run(swapped):
        if swapped:
            os.environ["LOCAL_RANK"] = str(1 - int(os.environ["RANK"]))
        rt = init()
        norm, stage = nn.BatchNorm2d(2, device=rt.device), nn.Conv2d(2, 2, 2, device=rt.device)
        conv = nn.Conv2d(2, 2, 2, device=rt.device).to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(norm.parameters(), lr=torch.tensor(0.1, device=rt.device))
        average = Average(stage.weight)
        state = {"norm": norm, "conv": conv, "stage": stage, "optimizer": optimizer, "average": average}
        checkpoints = Checkpointer(state, per_rank=per_rank, every_steps=1, background=background)
        if not checkpoints.restore():
            norm.running_mean += rt.rank + 1
            conv.weight.data.copy_(torch.arange(16).view(2, 2, 2, 2))
            average.update(stage.weight)
            checkpoints.step()
        tensors = [
            norm.running_mean,
            conv.weight,
            stage.weight,
            average.value,
            optimizer.param_groups[0]["lr"],
        ]
        assert {tensor.device for tensor in tensors} == {rt.device}
        return [tensor.tolist() for tensor in tensors]

    saved = values_of(2, tmp_path, lambda: run(swapped=False))
    assert saved[0] != saved[1]
    assert values_of(2, tmp_path, lambda: run(swapped=True)) == saved


def test_a_process_that_has_the_node_to_itself_gets_its_tensors_back_where_they_were(tmp_path):
    def run():
        average = Average(torch.ones(1, device="cuda:1"))
        checkpoints = Checkpointer({"average": average}, every_steps=1)
        restored = checkpoints.restore()
        checkpoints.step()
        return restored, str(average.value.device)

    assert [values_of(1, tmp_path, run) for _ in range(2)] == [[(0, "cuda:1")], [(1, "cuda:1")]]


@pytest.mark.parametrize("entry", ["model", "average"])
def test_a_gpu_that_fails_in_a_restore_is_blamed_and_the_checkpoint_is_not(tmp_path, entry):
    def run(fails):
        import gpu_lab

        rt = init(backend="gloo")  # NCCL's watchdog might see the error first
        model = nn.Linear(2, 2, device=rt.device)
        checkpoints = Checkpointer(
            {entry: model if entry == "model" else Average(model.weight)}, every_steps=1
        )
        if fails and rt.rank == 1:
            gpu_lab.fail(gpu_lab.ECC)
        try:
            checkpoints.restore()
        except Exception as error:
            failure = describe_failure(error, rt.rank)
            (tmp_path / f"rank-{rt.rank}").write_text(f"{failure.kind}: {failure.what}")
            os._exit(0)
        checkpoints.step()

    values_of(2, tmp_path, lambda: run(fails=False))
    run_ranks(2, tmp_path, lambda: run(fails=True))
    for rank, kind in enumerate(["echo", "gpus"]):
        assert re.match(
            f"{kind}: .* failed on rank 1: .*uncorrectable ECC", (tmp_path / f"rank-{rank}").read_text()
        )
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000000001"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_background_save_copies_to_pinned_memory_and_waits_once(tmp_path, ranks):
    def run():
        rt, log = init(), Path(os.environ["GPU_LAB_LOG"])
        layers = [layer for _ in range(20) for layer in (nn.Linear(300, 300), nn.BatchNorm1d(300))]
        checkpoints = Checkpointer(
            {"model": nn.Sequential(*layers).to(rt.device)}, every_steps=1, background=True
        )
        checkpoints.restore()
        os.environ["GPU_LAB_LOG_COPIES"] = "1"
        events = []
        for _ in range(2):
            start = log.stat().st_size
            checkpoints.step()
            writers.wait_for_all()
            events.append(re.findall(f"rank={rt.rank} (.*)", log.read_text()[start:]))
        return events, sum(tensor.nbytes for tensor in checkpoints._state._buffer._kept.values())

    for (first, second), needed in values_of(ranks, tmp_path, run):
        pinned = sum(int(event.partition("=")[2]) for event in first if event.startswith("pinned"))
        assert needed <= pinned < 1.2 * needed
        assert not any(event.startswith("pageable") for event in first)
        assert set(second) == {"synchronize"}
        # For the step, and then for all the copies. Ranks also make checksums, and here each kernel waits.
        assert len(second) == 2 or ranks > 1


@pytest.mark.parametrize("wrap", [training.ddp, training.fsdp])
@pytest.mark.parametrize("line", [130, *map(slow, range(0, 2 * snapshots.LINES, 50))])
def test_a_kill_in_a_snapshot_ends_in_the_same_weights(tmp_path, wrap, line):
    def killed():
        # Under NCCL the survivor would wait for ever, so it goes with its peer, as a supervisor would have it.
        if init().rank == 0:
            peer = psutil.Process(int(dist.distributed_c10d._get_default_store().get("peer")))
            threading.Thread(
                target=lambda: (peer.wait(), os.kill(os.getpid(), signal.SIGKILL)), daemon=True
            ).start()
        else:
            dist.distributed_c10d._get_default_store().set("peer", str(os.getpid()))
        snapshots.killed_in_a_snapshot(1, line, wrap=wrap, epochs=4)

    (tmp_path / "whole").mkdir()
    whole = values_of(2, tmp_path / "whole", lambda: training.train(wrap=wrap, epochs=4))[0]
    assert run_ranks(2, tmp_path, killed)[1].exit_code == -signal.SIGKILL
    digest, first = values_of(2, tmp_path, lambda: snapshots.train(wrap=wrap, epochs=4))[0]
    assert (digest, first > 5) == (whole, True)


@pytest.mark.parametrize("per_rank", [(), ["model"]], ids=["shared", "per rank"])
def test_a_foreground_save_adds_little_host_memory(tmp_path, per_rank):
    def run():
        device, process = init().device, psutil.Process()
        model = nn.ParameterList([torch.zeros(16 * MIB, device=device) for _ in range(10)]).requires_grad_(
            False
        )
        checkpoints = Checkpointer({"model": model}, per_rank=per_rank, background=False)
        if checkpoints.restore():
            return [weights[-1].item() for weights in model]
        for number, weights in enumerate(model):
            weights += number
        checkpoints.step()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = process.memory_info().rss
        checkpoints.save()
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 - before

    assert values_of(1, tmp_path, run)[0] <= 256 * MIB
    assert values_of(1, tmp_path, run) == [list(range(10))]


@pytest.mark.parametrize("background", [True, False])
def test_state_that_is_alike_on_all_gpus_follows_to_another_number_of_ranks(tmp_path, background):
    def run():
        average = Average(torch.ones(1, device=init().device))
        checkpoints = Checkpointer({"average": average}, every_steps=1, background=background)
        if not checkpoints.restore():
            average.value += 7
            checkpoints.step()
        return average.value.item()

    assert values_of(2, tmp_path, run) + values_of(3, tmp_path, run) == [7] * 5


def test_dtensors_in_a_ranks_own_state_and_in_a_result(tmp_path):
    def run():
        from torch.distributed.fsdp import fully_shard

        rt = init()
        stage = fully_shard(nn.Linear(4, 4, device=rt.device))
        average = Average(stage.weight)
        checkpoints = Checkpointer({"stage": stage, "average": average}, per_rank=["stage"], every_steps=1)
        if not checkpoints.restore():
            average.update(stage.weight)
            checkpoints.step()
        average.update(stage.weight)

        with pytest.raises(ValueError, match="full_tensor"):
            results.write_result(tmp_path / "result", average.value.norm())
        whole = average.value.redistribute(placements=[dtensor.Replicate()])
        results.write_result(path := tmp_path / f"result-{rt.rank}", whole)
        assert results.summarise(whole) == results.read_result(path).tolist()
        return results.read_result(path).tolist(), str(average.value.to_local().device)

    saved = values_of(2, tmp_path, run)
    assert [device for _, device in saved] == ["cuda:0", "cuda:1"]
    assert values_of(2, tmp_path, run) == saved


@pytest.mark.parametrize(("device", "warnings"), [("cuda", 1), ("cpu", 0)])
def test_dropout_inside_cudnn_is_warned_of(tmp_path, device, warnings):
    def run():
        from torch.backends import cudnn

        cudnn.enabled = False  # the stand-in has none to lay the weights out
        model = nn.GRU(2, 2, num_layers=2, dropout=0.1).to(device)
        cudnn.enabled = True
        Checkpointer({"model": model}).restore()

    (ending,) = run_ranks(1, tmp_path, run)
    assert (ending.error, sum("GRU's dropout" in line for line in ending.log)) == (None, warnings)


def test_logging_a_gpu_tensor_does_not_wait_for_the_device_and_the_gpus_peak_is_on_record(project, gpu_log):
    project.app("""
        import threading, torch
        from support.gpus import start_a_long_kernel
        loss, main_thread = torch.full((2**20,), 2.0, device=dist_runtime.init().device)[0], threading.get_ident()
        for owner, name in ((torch.Tensor, "item"), (torch.cuda, "synchronize"), (torch.cuda.Event, "synchronize")):
            def watched(*arguments, original=getattr(owner, name)):
                assert threading.get_ident() != main_thread or (HERE / "logged").exists()
                return original(*arguments)
            setattr(owner, name, watched)
        start_a_long_kernel()
        dist_runtime.log_metrics({"loss": loss})
        (HERE / "logged").touch()
        loss += 1
    """)
    project.sweep("gpus_per_node=1", GPU_LAB_LOG_COPIES="1").succeeds()
    (run,) = project.runs()
    assert (run["metrics"], "pageable" in gpu_log.read_text().rpartition("occupy")[2]) == ({"loss": 2}, False)
    assert run["attempts"][0]["peak_gpu_memory_bytes"] >= 2**22
    assert run["needs"]["runs_per_gpu"] > 1
