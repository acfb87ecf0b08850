import os
import sys

import pexpect
import pytest
import torch

from support import EXAMPLE
from support.project import NO_TORCH

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")


def test_discovery_and_import_stay_light(project):
    code = """
import sys, dist_runtime
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
print(sorted({kind.__name__ for kind in Plugins.instance().discover(Launcher)}))
print([name for name in ("torch", "submitit", "rich") if name in sys.modules])
"""
    launchers, heavy = project.python("-c", code).succeeds().splitlines()
    for name in ("DistLocalLauncher", "DistSlurmLauncher", "LocalLauncher", "SlurmLauncher"):
        assert repr(name) in launchers
    assert heavy == "[]"


@pytest.mark.parametrize("launcher", ["dist_slurm", "dist_local"])
def test_every_stock_key_is_there(project, launcher):
    project.app("pass")

    def keys(name):
        text = project.python("app.py", f"hydra/launcher={name}", "--cfg", "hydra", "-p", "hydra.launcher")
        return {line.partition(":")[0] for line in text.succeeds().splitlines()}

    assert keys("submitit_slurm") <= keys(launcher)


@without_gpu
@pytest.mark.slow
def test_the_clusters_command_runs_here_with_only_the_name_changed(project):
    keys = "nodes=4 gpus_per_node=2 partition=gpu network_interface=ib0 mem_gb=500 setup=[false]"
    output = project.sweep(keys, "lr=1e-2", app=EXAMPLE).succeeds()
    assert "1 node x 1 task x 2 ranks = 2 ranks, on CPUs; fitted to this machine" in output
    assert project.values()[0] > 0.95


@without_gpu
def test_device_cuda_without_a_gpu_is_refused(project):
    project.app("pass")
    assert "torch finds no GPU here" in project.sweep("device=cuda").fails()


def test_no_slurm_points_to_dist_local(project):
    project.app("pass")
    output = project.sweep("", "hydra/launcher=dist_slurm", PATH=str(project.path)).fails()
    assert "There is no SLURM here" in output
    assert "hydra/launcher=dist_local" in output
    assert "Traceback" not in output


def test_breakpoint_in_rank_0(project):
    project.app("""
        answer = 6 * 7
        if RANK == 0:
            breakpoint()
        return answer
    """)
    arguments = ["app.py", *project.sweep_arguments(f"ranks_per_node=2 {NO_TORCH}")]
    with pexpect.spawn(sys.executable, arguments, cwd=project.path, env=project.env, timeout=120) as terminal:
        terminal.expect_exact("(Pdb)")
        terminal.sendline("!answer += 1")
        terminal.expect_exact("(Pdb)")
        terminal.sendline("continue")
        terminal.expect(pexpect.EOF)
    assert project.values() == [43]


def test_runs_get_their_own_layouts_and_share_out_the_threads(project):
    project.app(
        top="import submitit",
        body="return [os.environ['WORLD_SIZE'], os.environ['OMP_NUM_THREADS'], submitit.JobEnvironment().job_id]",
        config="x: 1",
    )
    project.env.pop("OMP_NUM_THREADS", None)
    project.sweep(f"ranks_per_node=${{x}} {NO_TORCH}", "x=1,2").succeeds()
    cpus = len(os.sched_getaffinity(0))
    assert project.values() == [
        ["1", str(cpus), project.status(0).job_id],
        ["2", str(max(1, cpus // 2)), project.status(1).job_id],
    ]


@pytest.mark.slow
def test_a_global_preset_under_the_stock_launchers_name_is_named_with_an_edit_that_works(project):
    keys = "hydra: {launcher: {timeout_min: 600}}"
    project.app("return HydraConfig.get().launcher.timeout_min")
    project.write("hydra/launcher/submitit_local.yaml", f"# @package _global_\n{keys}")
    output = project.sweep("dry_run=true").succeeds()
    assert "these jobs lack its timeout_min" in output
    edit = output.partition("put `")[2].partition("`")[0]
    project.write("hydra/launcher/my_site.yaml", f"# @package _global_\n{edit}\n{keys}")
    project.sweep(NO_TORCH, "hydra/launcher=my_site").succeeds()
    assert project.values()[-1] == 600
