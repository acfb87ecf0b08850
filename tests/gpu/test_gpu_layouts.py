"""Each rank computes on its own GPUs, whatever the layout and the framework."""

import os
import re

import pytest

from support import slow
from support.ranks import values_of

pytestmark = pytest.mark.usefixtures("stand_in")

ACCELERATE = """
    import accelerate, torch
    accelerator = accelerate.Accelerator()
    net = torch.nn.Linear(2, 1)
    model, loader = accelerator.prepare(net, torch.utils.data.DataLoader(torch.ones(4, 2)))
    for batch in loader:
        accelerator.backward(model(batch).sum())
    accelerator.wait_for_everyone()
    assert accelerator.gather(torch.ones(1, device=accelerator.device)).tolist() == [1, 1]

    from support import transformers_training
    transformers_training.train(every_steps=8, arguments={"num_train_epochs": 1})
"""
LIGHTNING = """
    import lightning
    from support import lightning_training
    lightning_training.train(every_steps=2, trainer={"max_epochs": 1})
    fabric = lightning.Fabric()
    fabric.launch()
    assert fabric.all_reduce(1, reduce_op="sum").item() == 2
"""


def gpus_opened(log):
    """By rank, as the node numbers them."""
    found = re.findall(r"rank=(\d+) context gpu=(\d+)", log.read_text())
    return [sorted({int(gpu) for rank, gpu in found if rank == str(wanted)}) for wanted in range(2)]


@pytest.mark.parametrize("app", [slow(ACCELERATE), LIGHTNING], ids=["accelerate", "lightning"])
def test_frameworks_with_two_gpus_per_rank(project, gpu_log, app):
    project.app(app)
    project.sweep("gpus_per_node=4 gpus_per_rank=2").succeeds()
    assert gpus_opened(gpu_log) == [[0], [2]]


@pytest.mark.parametrize("app", [ACCELERATE, slow(LIGHTNING)], ids=["accelerate", "lightning"])
def test_frameworks_in_tasks_that_see_only_their_own_gpu(cluster, gpu_log, app):
    cluster.app(f"    import torch; assert torch.cuda.device_count() == 1\n{app}")
    cluster.sweep("gpus_per_node=2 tasks_per_node=2 srun_args=['--gpus-per-task=1']").succeeds()
    assert gpus_opened(gpu_log) == [[0], [1]]


def test_each_task_checks_only_its_own_gpus(cluster, gpu_log):
    cluster.app("pass")
    cluster.sweep("gpus_per_node=4 tasks_per_node=2").succeeds()
    assert sorted(re.findall(r"context gpu=(\d+)", gpu_log.read_text())) == ["0", "1", "2", "3"]


def test_submitits_export_leaves_a_rank_its_own_gpu(project, gpu_log):
    project.app("""
        import submitit, torch
        submitit.helpers.TorchDistributedEnvironment().export()
        torch.ones(1).cuda()
    """)
    project.sweep("gpus_per_node=2", CUDA_VISIBLE_DEVICES="3,1").succeeds()
    assert gpus_opened(gpu_log) == [[3], [1]]


def test_a_backend_for_both_kinds_of_tensor(tmp_path):
    def run():
        import torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp

        from dist_runtime import init

        rt = init(backend="cpu:gloo,cuda:nccl")
        totals = [torch.ones(1, device=device) for device in ("cpu", rt.device)]
        for total in totals:
            dist.all_reduce(total)
        dcp.async_save({"total": totals[1]}, checkpoint_id=tmp_path / "own").result()
        return [total.item() for total in totals]

    assert values_of(2, tmp_path, run) == [[2, 2]] * 2
    assert (tmp_path / "own/.metadata").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to mount over sysfs")
@pytest.mark.parametrize("env", [{}, {"OMP_PROC_BIND": "false"}], ids=["left to us", "the user's own"])
def test_ranks_are_bound_to_the_cpus_near_their_gpus(project, env):
    cpus = sorted(os.sched_getaffinity(0))
    domains = [cpus[len(cpus) // 2 :], cpus[: len(cpus) // 2]]
    for gpu, near in enumerate(domains):
        project.write(f"pci/0000:0{gpu}:00.0/local_cpulist", ",".join(map(str, near)) + "\n")
    project.prefix = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind pci /sys/bus/pci/devices && exec "$@"',
        "-",
    ]
    project.app("report(cpus=sorted(os.sched_getaffinity(0)))")
    project.sweep("gpus_per_node=2", **env).succeeds()
    assert [row["cpus"] for row in project.reports()] == ([cpus, cpus] if env else domains)


def test_workers_that_the_app_spawns_keep_the_gpus_that_it_chose(project):
    project.app(
        top="""
            import torch, torch.distributed as dist

            def worker(index):
                torch.cuda.set_device(index)
                dist.init_process_group("gloo", init_method=f"file://{HERE}/store", rank=index, world_size=2)
                report(index=index, devices=[dist_runtime.init().device.index, torch.cuda.current_device()])
                dist.barrier()
        """,
        body="torch.multiprocessing.spawn(worker, nprocs=2)",
    )
    project.python("app.py").succeeds()
    assert sorted(row["devices"] for row in project.reports()) == [[0, 0], [1, 1]]
