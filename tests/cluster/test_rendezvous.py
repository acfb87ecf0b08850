"""Finding each other across nodes, under our launcher and under the others."""

import re
import sys

import pytest
import torch

from support import slow
from support.lab import SCRIPT
from support.project import NO_TORCH
from support.worlds import JOINS, assert_world

SRUN = ["srun", "-N2", "--ntasks-per-node=2", sys.executable, "app.py"]


@pytest.mark.slow
def test_srun_with_several_runs_in_one_process(cluster):
    cluster.app(JOINS)
    cluster.start(*SRUN, "-m", "x=1,2").succeeds()
    for x in (1, 2):
        assert_world(cluster.reports(x=x), nodes=2, per_node=2)
    assert not list(cluster.path.glob(".dist-runtime-*"))


@pytest.mark.slow
def test_the_stock_slurm_launcher(cluster):
    cluster.app(JOINS)
    cluster.sweep("nodes=2", "hydra/launcher=submitit_slurm").succeeds()
    assert_world(cluster.reports(), nodes=2, per_node=1)


@pytest.mark.parametrize(
    "command", [["salloc", "-N2", "-n4"], slow(["sbatch", "-N2", "-n4", "--wait"])], ids=lambda c: c[0]
)
def test_plain_python_in_an_allocation_is_alone(cluster, command):
    cluster.app(JOINS)
    cluster.write("job.sh", f"#!/bin/sh\nexec {sys.executable} app.py").chmod(0o755)
    cluster.start(*command, "./job.sh").succeeds()
    assert_world(cluster.reports(), nodes=1, per_node=1)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_srun_with_gpus_that_torch_cannot_use(cluster):
    cluster.app(JOINS)
    assert "SLURM gave this job GPUs" in cluster.start("srun", "-G1", sys.executable, "app.py").fails()


def debian_hosts(lab, project, nodes):
    """Each node knows itself as 127.0.1.1, and no other node by name."""
    addresses = re.findall(r"^(?:::ffff:)?10\.\S+", (lab.dir / "etc/hosts").read_text(), re.MULTILINE)
    for node in nodes:
        others = "".join(
            f"{address} {'login' if address.endswith('254') else 'unnamed'}\n" for address in addresses
        )
        hosts = project.write(f"hosts-{node}", f"127.0.0.1 localhost\n127.0.1.1 {node}\n{others}")
        lab.on(node, "mount", "--bind", str(hosts), "/etc/hosts")


@pytest.mark.slow
def test_host_names_that_resolve_to_loopback_or_not_at_all(own_cluster):
    lab, project = own_cluster("--nodes", "2")
    debian_hosts(lab, project, ["node01", "node02"])
    project.app(JOINS)
    project.sweep("nodes=2 ranks_per_node=2", "x=1").succeeds()
    assert_world(project.reports(x=1), nodes=2, per_node=2)
    project.start(*SRUN, "x=2").succeeds()
    assert_world(project.reports(x=2), nodes=2, per_node=2)

    by_hand = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    machines = [
        project.start(
            SCRIPT, "_on", lab.dir, node, *by_hand, f"--node-rank={rank}", f"--master-addr={master}", "app.py"
        )
        for rank, (node, master) in enumerate([("node01", "node01"), ("node02", "10.77.0.1")])
    ]
    for machine in machines:
        machine.succeeds()
    assert_world(project.reports(x=0), nodes=2, per_node=1)


@pytest.mark.parametrize("ports", ["null", slow("29500-29502")])
def test_concurrent_jobs_on_one_node(cluster, ports):
    all_running = "\n    (HERE / f'up{cfg.x}').touch(); wait_until(lambda: len(list(HERE.glob('up*'))) == 3)"
    cluster.app(all_running + JOINS)
    cluster.sweep(f"nodelist=node01 ranks_per_node=2 master_port={ports}", "x=1,2,3").succeeds()
    assert cluster.values() == [3, 3, 3]
    used = {row["env"]["MASTER_PORT"] for row in cluster.reports()}
    assert len(used) == 3
    assert ports == "null" or used == {"29500", "29501", "29502"}


@pytest.mark.parametrize(
    ("keys", "env", "expected"),
    [
        ("", {}, ["eth0", None]),
        ("network_interface=eth0", {}, ["eth0", "=eth0"]),
        ("network_interface=eth0", {"GLOO_SOCKET_IFNAME": "a", "NCCL_SOCKET_IFNAME": "b"}, ["a", "b"]),
        slow("", {"GLOO_SOCKET_IFNAME": "a"}, ["a", None]),
    ],
)
def test_the_users_interface_wins(cluster, keys, env, expected):
    cluster.app("report(names=[os.environ.get(f'{name}_SOCKET_IFNAME') for name in ('GLOO', 'NCCL')])")
    cluster.sweep(f"nodes=2 {NO_TORCH} {keys}", **env).succeeds()
    assert [row["names"] for row in cluster.reports()] == [expected] * 2


def test_an_unknown_interface(cluster):
    cluster.app("pass")
    output = cluster.sweep(f"nodes=2 {NO_TORCH} network_interface=ib9 rendezvous_timeout_s=1").fails()
    assert "has no network interface 'ib9'" in output


@pytest.mark.parametrize("absent", ["node01", "node02"])
def test_a_node_that_never_arrives_is_named(cluster, absent):
    cluster.app("pass")
    script = f'#!/bin/sh\n[ "$(hostname)" = {absent} ] || exec {sys.executable} "$@"'
    cluster.write("python.sh", script).chmod(0o755)
    keys = f"nodes=2 nodelist=[node01,node02] python=./python.sh rendezvous_timeout_s=3 max_restarts=0 {NO_TORCH}"
    assert f"on {absent} never arrived" in cluster.sweep(keys).fails()


@pytest.mark.slow
def test_a_node_that_never_joins_under_srun_is_named(cluster):
    cluster.app("os.environ['SLURM_NODEID'] == '1' or dist_runtime.init(timeout_s=2)")
    command = cluster.start("srun", "-N2", "-w", "node[02-03]", sys.executable, "app.py")
    assert "nothing came from node03" in command.fails()


def test_code_that_still_calls_submitits_export(cluster):
    cluster.app("""
        import submitit, torch, torch.distributed as dist
        env = submitit.helpers.TorchDistributedEnvironment().export()
        dist.init_process_group("gloo", rank=env.rank, world_size=env.world_size)
        total = torch.tensor([env.rank])
        dist.all_reduce(total)
        report(seen=[env.rank, env.local_rank, total.item(), os.environ["CUDA_VISIBLE_DEVICES"]])
    """)
    cluster.sweep("nodes=2 gpus_per_node=2 device=cpu").succeeds()
    assert [row["seen"] for row in cluster.reports()] == [
        [rank, rank % 2, 6, str(rank % 2)] for rank in range(4)
    ]


@pytest.mark.slow
def test_an_app_that_points_every_node_at_itself(cluster):
    cluster.app(
        "os.environ['MASTER_ADDR'] = 'localhost'; import torch; torch.distributed.init_process_group()"
    )
    assert "but rank 0 is on another node" in cluster.sweep("nodes=2").fails()
