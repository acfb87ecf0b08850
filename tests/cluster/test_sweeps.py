"""Whole sweeps on real SLURM."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from support import EXAMPLE, slow, wait_for
from support.lab import AS_NOBODY, Lab
from support.project import NO_TORCH
from support.worlds import JOINS, assert_world

TWO_BY_TWO = "nodes=2 gpus_per_node=2 device=cpu"


def assert_the_example_learns(lab, project):
    output = project.sweep(TWO_BY_TWO, "lr=1e-3,1e-2", app=EXAMPLE).succeeds()
    assert "2 nodes x 1 task x 2 ranks = 4 ranks" in output
    assert [row["overrides"] for row in project.returns()] == [["lr=0.001"], ["lr=0.01"]]
    assert min(project.values()) > 0.95
    assert [lab.final_state(project.status(index).job_id) for index in (0, 1)] == ["COMPLETED"] * 2
    project.assert_no_process_left()


@pytest.mark.slow
def test_the_example_as_root(lab, cluster):
    assert_the_example_learns(lab, cluster)


@pytest.mark.slow
def test_the_example_as_an_ordinary_user(own_cluster, request):
    home = Path(tempfile.mkdtemp())
    request.addfinalizer(lambda: shutil.rmtree(home))
    lab, project = own_cluster(*Lab.sharing_python(), path=home)
    shutil.chown(home, 65534)
    project.prefix += AS_NOBODY
    assert_the_example_learns(lab, project)
    assert (home / "sweep/0/train.log").stat().st_uid == 65534


@pytest.mark.slow
def test_four_ranks_reach_the_weights_of_one_process(cluster):
    cluster.app("""
        import torch
        rt = dist_runtime.init()
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
        torch.save(net.state_dict(), HERE / f"start{rt.rank}.pt")
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batch in torch.randn(20, 32, 8):
            share = batch[rt.rank :: rt.world_size]
            optimizer.zero_grad()
            (model(share) - share[:, :1].sin()).square().mean().backward()
            optimizer.step()
        torch.save(net.state_dict(), HERE / f"{rt.world_size}-{rt.rank}.pt")
    """)
    cluster.python("app.py").succeeds()
    cluster.sweep(TWO_BY_TWO).succeeds()
    alone = torch.load(cluster.path / "1-0.pt")
    assert not torch.allclose(
        alone["0.weight"], torch.load(cluster.path / "start0.pt")["0.weight"], atol=1e-2
    )
    for rank in range(4):
        torch.testing.assert_close(torch.load(cluster.path / f"4-{rank}.pt"), alone)


@pytest.mark.parametrize(
    ("keys", "per_node", "tasks", "gpus", "threads"),
    [
        ("gres=gpu:2 cpus_per_gpu=2 mem_per_gpu=1G", 2, 2, 2, 2),
        slow(
            "gpus_per_node=2 tasks_per_node=2 cpus_per_task=2 srun_args=['--cpu-bind=none','-mcyclic']",
            2,
            4,
            2,
            2,
        ),
        slow("gpus_per_task=2 tasks_per_node=2", 4, 4, 4, 1),
        slow("gpus_per_node=4 gpus_per_rank=2", 2, 2, 4, 1),
        slow("gpus_per_node=4 ranks_per_node=1 cpus_per_task=2", 1, 2, 4, 2),
        slow("ranks_per_node=3", 3, 2, 0, 1),
    ],
    ids=["task per node", "task per GPU", "GPUs per task", "GPUs per rank", "rank per node", "CPU only"],
)
def test_layouts(cluster, keys, per_node, tasks, gpus, threads):
    cluster.app(JOINS)
    cluster.env.pop("OMP_NUM_THREADS", None)
    cluster.sweep(f"nodes=2 device=cpu {keys}").succeeds()
    assert_world(cluster.reports(), nodes=2, per_node=per_node)
    for row in cluster.reports():
        assert row["env"]["SLURM_NTASKS"] == str(tasks)
        assert row["env"].get("CUDA_VISIBLE_DEVICES", "") == ",".join(map(str, range(gpus)))
        assert row["threads"] == threads


def test_slurm_keys_reach_slurm(lab, cluster):
    cluster.app(
        top="import submitit",
        body="""
            env = submitit.JobEnvironment()
            print("to stderr", file=sys.stderr)
            return [env.job_id, HydraConfig.get().job.id, str(env.paths.stdout), os.environ["A"], os.environ["B"]]
        """,
        config=f"""
            x: 0
            hydra:
              launcher:
                setup: [export A=set-up]
                teardown: [echo bye >> torn-down]
                python: env B=wrapped {sys.executable}
                additional_parameters: {{nice: 7}}
        """,
    )
    keys = "partition=grace name=mine timeout_min=7 mem_gb=3 account=team array_parallelism=1 exclusive=true"
    more = "exclude=[node01,node02] nodelist=node04 stderr_to_stdout=true submitit_folder=logs/%A/%a"
    cluster.sweep(f"{keys} {more} {NO_TORCH}", "x=1,2").succeeds()
    job_id, hydra_id, stdout, *variables = cluster.values()[1]
    assert (job_id, hydra_id, variables) == (cluster.status(1).job_id, job_id, ["set-up", "wrapped"])
    assert "to stderr" in Path(stdout).read_text()
    assert lab.final_state(job_id) == "COMPLETED"
    shown = lab.run("scontrol", "show", "job", job_id).split()
    expected = (
        "Partition=grace JobName=mine TimeLimit=00:07:00 MinMemoryNode=3G Account=team Nice=7 NumCPUs=32"
    )
    assert {*expected.split(), "ExcNodeList=node[01-02]", "NodeList=node04", "ArrayTaskThrottle=1"} <= set(
        shown
    )
    assert (cluster.path / "torn-down").read_text() == "bye\n" * 2


def test_one_task_without_srun(lab, cluster):
    cluster.app("assert cfg.x == 0; return os.environ.get('SLURM_STEP_ID')")
    cluster.sweep(f"use_srun=false ranks_per_node=2 {NO_TORCH}", "x=0,1").fails()
    assert cluster.values()[0] in (None, "-5")  # SLURM 26.05 gives the batch script a number
    assert [lab.final_state(cluster.status(index).job_id) for index in (0, 1)] == ["COMPLETED", "FAILED"]


@pytest.mark.parametrize(
    "awkward", ["é 100%j %% 'a' \"b\" #c $HOME `touch PWNED`", "x\ntouch PWNED\n$(touch PWNED)"]
)
def test_text_stays_text(own_cluster, tmp_path, request, awkward):
    lab, project = own_cluster("--nodes", "1", path=tmp_path / awkward)
    project.app(
        "print('hello'); return [cfg.text, HydraConfig.get().runtime.output_dir]", config="{x: 0, text: ''}"
    )
    quoted = "'" + awkward.replace("'", "\\'") + "'"
    keys = [f"hydra.launcher.{key}={quoted}" for key in ("name", "comment")]
    project.sweep(NO_TORCH, f"hydra.sweep.dir={quoted}", f"text={quoted}", *keys, "x=1,2").succeeds()
    sweep = project.path / awkward
    assert project.values() == [[awkward, str(sweep / "0")], [awkward, str(sweep / "1")]]
    job_id = project.status(0, awkward).job_id
    assert lab.job(job_id, "Name") == lab.job(job_id, "Comment") == awkward
    assert (sweep / f".submitit/{job_id}_batch.log").exists()
    assert not list(tmp_path.rglob("PWNED"))
    if "%" in awkward and lab.release == "26.05":
        request.applymarker(pytest.mark.xfail(reason="a known problem in docs/sites.md", strict=True))
    assert "hello" in (sweep / f".submitit/{job_id}/{job_id}_0_log.out").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("partition=gpus", "Set hydra.launcher.partition to one of: main, grace, urgent"),
        ("gpus_per_node=64", "SLURM refused the job"),
        ("gpus_per_node=4 tasks_per_node=${x}", "do not divide among 3 tasks"),
    ],
)
def test_a_refusal_queues_nothing_and_leaves_the_folder_usable(lab, cluster, keys, message):
    cluster.app("pass", config="x: 1")
    output = cluster.sweep(keys, "x=1,3").fails()
    assert message in output
    assert "Traceback" not in output
    assert not lab.run("squeue", "-h")
    assert not (cluster.path / "sweep/.dist").exists()


def test_submitting_from_inside_a_job(cluster):
    cluster.app("return [os.environ[name] for name in ('WORLD_SIZE', 'SLURM_NTASKS')]")
    command = [sys.executable, "app.py", *cluster.sweep_arguments(f"nodes=2 mem_gb=1 {NO_TORCH}")]
    cluster.start("srun", "-n1", "--mem-per-cpu=100", "env", "RANK=5", "WORLD_SIZE=9", *command).succeeds()
    assert cluster.values() == [["2", "2"]]


def test_ctrl_c_leaves_the_jobs_running_and_says_so(lab, cluster):
    cluster.app("report(); wait_for_file('go')")
    sweep = cluster.sweep(NO_TORCH)
    cluster.await_reports(1)
    cluster.launcher_process().send_signal(2)
    assert f"dist-sweep cancel {cluster.path}/sweep" in sweep.fails()
    assert "Traceback" not in sweep.output
    cluster.write("go", "")
    wait_for(lambda: cluster.status().state == "completed", "the run to finish by itself")


def test_a_strict_setup_with_options_of_its_own_and_no_exported_environment(lab, cluster):
    setup = ["#SBATCH --nice=9", "set -euo pipefail", f"export TEST_PROJECT={cluster.path}"]
    launcher = {"setup": setup, "teardown": ["touch torn-down"], "additional_parameters": {"export": "NONE"}}
    cluster.app("raise ValueError('ran')", config=json.dumps({"hydra": {"launcher": launcher}}))
    assert "raised ValueError: ran" in cluster.sweep(NO_TORCH, "hydra/sweeper=basic").fails()
    assert lab.final_state(cluster.status().job_id) == "FAILED"
    assert lab.job(cluster.status().job_id, "Nice") == "9"
    assert (cluster.path / "torn-down").exists()
