import pytest
import torch

from support import EXAMPLE
from support.interruptions import TRAINS, endings, fault_once

GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a CUDA device")]

ON_A_GPU = """
    import torch, torch.distributed as dist
    rt = dist_runtime.init()
    total = torch.ones(1, device=rt.device)
    dist.all_reduce(total)
    report(seen=[dist.get_backend(), rt.device, torch.cuda.current_device(), total.item()])
"""


@pytest.mark.parametrize("preload", ["true", "false"])
def test_each_rank_has_its_gpu_and_nccl(project, preload):
    project.app(ON_A_GPU)
    project.sweep(f"gpus_per_node={GPUS} preload={preload}").succeeds()
    assert [row["seen"] for row in project.reports()] == [["nccl", f"cuda:{n}", n, GPUS] for n in range(GPUS)]


def test_plain_python(project):
    project.app(ON_A_GPU)
    project.python("app.py").succeeds()
    assert project.reports()[0]["seen"] == ["nccl", "cuda:0", 0, 1]


def test_a_result_on_the_gpu_reaches_the_sweeper_on_the_cpu(project):
    project.app("import torch; return torch.ones(1, device=dist_runtime.init().device)")
    project.sweep("gpus_per_node=1").succeeds()
    assert project.values() == ["tensor([1.])"]


def test_the_example_learns(project):
    project.sweep(f"gpus_per_node={GPUS}", app=EXAMPLE).succeeds()
    assert project.values()[0] > 0.95


def test_a_restart_resumes_cuda_random_state_from_a_background_save(project):
    project.app(
        TRAINS, top=fault_once("HydraConfig.get().job.num and os.kill(os.getpid(), signal.SIGKILL)", rank=0)
    )
    project.sweep(f"gpus_per_node={GPUS}", "x=0,1", "+every=4").succeeds()
    assert [endings(project, index) for index in (0, 1)] == [["completed"], ["crash", "completed"]]
    assert project.values()[0] == project.values()[1]
