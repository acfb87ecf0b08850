"""Runs on the stand-in GPUs of the SLURM lab, through interruptions and off bad nodes."""

import contextlib
import os

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from support import EXAMPLE, slow, wait_for
from support.interruptions import TRAINS, endings, preempt_run_1, unbroken

pytestmark = pytest.mark.usefixtures("stand_in")


def rank_1_once_it_trains(cluster, attempt):
    """Of run 1."""

    def has_stepped():
        status = cluster.status(1)
        return status and len(status.attempts) > attempt and status.attempts[attempt].steps

    wait_for(has_stepped, f"a step of attempt {attempt}", timeout_s=300)
    for process in cluster.processes():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{process.pid}/fd/1").endswith("sweep/1/logs/rank1.log"):
                return process
    raise AssertionError("the run has ended already")


def last_weights(folder):
    checkpoint = max(folder.glob("checkpoints/step-*"))
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    tensors = {key: torch.empty(entry.size) for key, entry in stored.items()}
    dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
    return checkpoint.name, {key: tensor.tolist() for key, tensor in tensors.items()}


@pytest.mark.parametrize(("app", "nodes"), [("train.py", 2), slow("train_fsdp.py", 1)])
def test_the_examples_end_with_an_unbroken_runs_weights(lab, cluster, app, nodes):
    keys = f"nodes={nodes} gpus_per_node=2 partition=grace runs_per_job=2"
    sweep = cluster.sweep(keys, "lr=1e-2,1e-2", "epochs=10", app=EXAMPLE.with_name(app))
    (
        rank := rank_1_once_it_trains(cluster, attempt=0)
    ).suspend()  # so that it cannot finish before the notice
    lab.preempt(cluster.status(1).attempts[0].hosts[0])
    wait_for(lambda: (first := cluster.status(1).attempts[0]).announced_end or first.ended_by, "the notice")
    with contextlib.suppress(psutil.NoSuchProcess):  # SLURM's own SIGCONT may have reached it
        rank.resume()
    rank_1_once_it_trains(cluster, attempt=1).kill()
    assert f"{2 * nodes} ranks, 1 GPU each" in sweep.succeeds()
    assert endings(cluster, 1) == ["preemption", "crash", "completed"]
    assert cluster.status(1).attempts[0].saved_step
    assert last_weights(cluster.path / "sweep/1") == last_weights(cluster.path / "sweep/0")
    assert cluster.values()[1] == cluster.values()[0] > 0.9


@pytest.mark.parametrize(
    ("framework", "options"),
    [("lightning", ""), slow("lightning", "trainer={'strategy': 'fsdp'}"), slow("transformers", "")],
    ids=["lightning", "lightning with FSDP", "transformers"],
)
def test_the_frameworks_end_with_an_unbroken_runs_weights(lab, cluster, gpu_log, framework, options):
    app = f"""
    from support import {framework}_training
    return {framework}_training.train(on_step, every_steps=4, {options})
    """
    assert preempt_run_1(lab, cluster, app, "gpus_per_node=2") == [*range(1, 12), *range(9, 13)]
    assert endings(cluster, 1) == ["preemption", "crash", "completed"]
    assert "rank=1 ncclCommInit size=2 gpu=1" in gpu_log.read_text()


ECC_WHILE_TRAINING = """
    def fault(rt, step):
        if (socket.gethostname(), step) == ("node02", 6):
            import gpu_lab, torch
            gpu_lab.fail(gpu_lab.ECC)
            torch.cuda.synchronize()
"""


@pytest.mark.parametrize(
    ("env", "top", "words"),
    [
        slow({"GPU_LAB_BUSY": "1"}, "", "busy or unavailable"),
        ({"GPU_LAB_INIT_HANG": "1"}, "", "the start of their driver did not end within 20 s"),
        slow({"GPU_LAB_ERROR": "214"}, "", "uncorrectable ECC error"),
        ({}, ECC_WHILE_TRAINING, "uncorrectable ECC error"),
    ],
    ids=["busy", "hangs at start", "ECC at start", "ECC while training"],
)
def test_a_node_with_a_bad_gpu_is_left(cluster, env, top, words):
    cluster.app(TRAINS, top=top)
    keys = "nodes=2 gpus_per_node=1 rendezvous_timeout_s=80"
    output = cluster.sweep(keys, "+every=4", GPU_LAB_FAULT_HOST="node02", **env).succeeds()
    first, second = cluster.status().attempts
    assert (first.failure.host, first.failure.kind) == ("node02", "gpus")
    assert words in first.failure.what
    assert words in output
    assert "node02" not in second.hosts
    assert cluster.values() == [unbroken(2)]


def test_a_node_on_which_torch_finds_no_gpu_is_left(cluster):
    cluster.write(
        "driver.py",
        "import os, socket\nif socket.gethostname() == 'node01': os.environ['GPU_LAB_GPUS'] = '0'",
    )
    cluster.app("return socket.gethostname()")
    assert "finds no usable GPU" in cluster.sweep("gpus_per_node=1 preload=[driver]").succeeds()
    assert [attempt.hosts for attempt in cluster.status().attempts] == [["node01"], ["node02"]]
