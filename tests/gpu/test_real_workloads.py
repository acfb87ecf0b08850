"""Exact resumes, errors and hangs with what the stand-in lacks: cuDNN, CUDA graphs and NCCL's own kernels."""

import importlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import dist_runtime
from dist_runtime.rank import metric_log
from dist_runtime.rank.checkpoint import writers
from support import workloads
from support.interruptions import endings
from support.ranks import run_ranks, values_of
from support.training import saved_steps

pytestmark = pytest.mark.usefixtures("real_gpu")

WORKLOADS = [
    (workloads.convolutions_in_fp16, 1),
    (workloads.attention_with_recomputation, 1),
    (workloads.lstm, 1),
    (workloads.graphed_callable, 1),
    (workloads.compiled_into_graphs, 1),
    (workloads.ddp_with_bucket_views, 2),
    (workloads.fsdp_in_bf16, 2),
    (workloads.fsdp_offloaded, 2),
]


@pytest.mark.parametrize(("workload", "ranks"), WORKLOADS)
def test_a_new_process_goes_on_to_the_same_weights(tmp_path, workload, ranks):
    def run():
        return workloads.train(workload, every_steps=5)

    unbroken = values_of(ranks, tmp_path, run)
    assert values_of(ranks, tmp_path, run) == [(5, weights) for _, weights in unbroken]


def test_cudnns_dropout_does_not_resume_exactly_as_the_warning_says(tmp_path):
    def run():
        return workloads.train(workloads.lstm_with_dropout, every_steps=5)

    (unbroken,), (resumed,) = (run_ranks(1, tmp_path, run) for _ in range(2))
    assert any("LSTM's dropout" in line for line in unbroken.log), unbroken.traceback
    assert (resumed.value[0], resumed.value[1] == unbroken.value[1]) == (5, False)


@pytest.mark.parametrize(
    ("framework", "options"),
    [
        ("lightning", {"trainer": {"devices": 1, "precision": "16-mixed"}}),
        ("transformers", {"arguments": {"fp16": True, "dataloader_pin_memory": True}}),
    ],
    ids=["lightning", "transformers"],
)
def test_a_framework_in_fp16_goes_on_to_the_same_weights(tmp_path, framework, options):
    pytest.importorskip(framework)

    def run():
        del os.environ["WORLD_SIZE"]
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        steps, train = [], importlib.import_module(f"support.{framework}_training").train
        return train(steps.append, every_steps=7, **options), steps[0]

    ((weights, _),) = values_of(1, tmp_path, run)
    assert values_of(1, tmp_path, run) == [(weights, 8)]


@pytest.mark.parametrize("work", ["metrics", "save"])
def test_work_in_the_background_does_not_break_a_graphs_capture(tmp_path, work):
    def run():
        model = torch.nn.Linear(2, 2, device=dist_runtime.init().device)
        checkpoints = dist_runtime.Checkpointer({"model": model}, every_steps=1, background=True)
        checkpoints.restore()
        total, graph = torch.ones((), device="cuda"), torch.cuda.CUDAGraph()
        dist_runtime.log_metrics({"total": 0})
        writer, held_back = metric_log._log.writer, []
        writers.start = held_back.append
        with writer._writing:  # so that both threads do their work during the capture
            dist_runtime.log_metrics({"total": total}) if work == "metrics" else checkpoints.step()
            torch.cuda.synchronize()
            torch.cuda.set_stream(torch.cuda.Stream())
            graph.capture_begin()
        total += 1
        with ThreadPoolExecutor(1) as thread:
            for task in (*held_back, metric_log.flush):
                thread.submit(task).result()
        graph.capture_end()
        graph.replay()
        logged = dist_runtime.load_results(Path.cwd())[0]["total"]
        return total.item(), logged, saved_steps(Path("checkpoints"))

    assert values_of(1, tmp_path, run) == [(2, 1, []) if work == "metrics" else (2, 0, [1])]


def test_a_crash_goes_on_from_a_pinned_snapshot(project):
    project.app("""
        import torch
        from dist_runtime.rank.checkpoint import node_memory
        rt = dist_runtime.init()
        model = torch.nn.ParameterList([torch.zeros(2**20, device=rt.device)]).requires_grad_(False)
        checkpoints = dist_runtime.Checkpointer({"model": model}, every_s=3600)
        step = checkpoints.restore()
        report(step=step, bounds=[each.item() for each in model[0].aminmax()])
        while rt.attempt == 0:
            if node_memory.of_this_rank().labels():
                report(pinned=node_memory.of_this_rank()._files[0].buffer.data.is_pinned())
                os.kill(os.getpid(), signal.SIGKILL)
            model[0] += 1
            checkpoints.step()
    """)
    project.sweep("gpus_per_node=1").succeeds()
    _, before, after = project.reports()
    assert before["pinned"]
    assert after["step"] > 0
    assert after["bounds"] == [after["step"]] * 2


@pytest.mark.parametrize(
    ("statement", "kinds", "words"),
    [
        ("torch.empty(2**42, device=device)", ["exception"], "CUDA out of memory"),
        ("torch.cuda.set_device(99)", ["exception"], "invalid device ordinal"),
        ("torch.distributed.all_reduce(torch.ones(1))", ["exception"], 'backend="cpu:gloo,cuda:nccl"'),
        ("gpus.read_an_illegal_address(device)", ["fault", "fault"], "illegal memory access"),
    ],
    ids=["out of memory", "no such GPU", "a CPU tensor", "an illegal address"],
)
def test_cudas_own_errors_are_told_apart(project, statement, kinds, words):
    project.app(
        f"device = dist_runtime.init().device\n{statement}", top="import torch\nfrom support import gpus"
    )
    assert words in project.sweep("gpus_per_node=1").fails()
    assert [attempt.failure.kind for attempt in project.status().attempts] == kinds


def test_a_kernel_that_does_not_end_is_a_hang_and_the_gpu_works_afterwards(project):
    project.app("""
        import torch
        rt = dist_runtime.init()
        for step in range(3):
            if (rt.attempt, step) == (0, 2):
                torch.cuda._sleep(2 * 10**11)  # cycles: about 100 s
            total = torch.ones(3, device=rt.device).sum().item()
            dist_runtime.should_stop(step)
        return total
    """)
    project.sweep("gpus_per_node=1 hang_timeout_s=10").succeeds()
    assert (endings(project), project.values()) == (["hang", "completed"], [3])
