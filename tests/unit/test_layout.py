import re
from pathlib import Path

import pytest

from dist_runtime.errors import StartupError, UsageError
from dist_runtime.node.worker_env import placements
from dist_runtime.protocol.devices import choose_devices
from dist_runtime.record.folder import SweepRecord
from dist_runtime.scheduler import script
from dist_runtime.sweep.plan import layout, validation
from dist_runtime.sweep.submit import sbatch_request


def settings(**keys):
    return validation.parse_settings({"submitit_folder": "/s/.submitit/%j", "name": "app", **keys})


def plan(**keys):
    return layout.plan_layout(settings(**keys))


def directives(**keys):
    asked = sbatch_request.make_request(
        settings(**keys),
        plan(**keys),
        (1, 1),
        sbatch_request.Place(SweepRecord(Path("/s")), "/", "python"),
        [],
    )
    return {key: value for key, value in asked.directives.items() if value is not None}


def devices_by_task(shape, node, visible):
    return [
        [
            choose_devices(
                place.local_rank,
                ranks_per_node=shape.ranks_per_node,
                ranks_per_task=shape.ranks_per_task,
                gpus_per_rank=shape.gpus_per_rank,
                visible=visible,
            )
            for place in placements(shape, node, task)
        ]
        for task in range(shape.tasks_per_node)
    ]


@pytest.mark.parametrize(
    ("keys", "devices"),
    [
        ({"gpus_per_node": 4}, [[(0,), (1,), (2,), (3,)]]),
        ({"gres": "gpu:4"}, [[(0,), (1,), (2,), (3,)]]),
        ({"gres": "nvme:1,gpu:a100:2"}, [[(0,), (1,)]]),
        ({"gres": "gpu:a100"}, [[(0,)]]),
        ({"additional_parameters": {"gres": "gpu:2"}}, [[(0,), (1,)]]),
        ({"additional_parameters": {"gpus_per_node": "h100:2"}}, [[(0,), (1,)]]),
        ({"gpus_per_node": 4, "tasks_per_node": 4}, [[(0,)], [(1,)], [(2,)], [(3,)]]),
        ({"gpus_per_task": 1, "tasks_per_node": 2}, [[(0,)], [(1,)]]),
        ({"gpus_per_task": 2, "tasks_per_node": 2}, [[(0,), (1,)], [(2,), (3,)]]),
        ({"gpus_per_task": 2, "gpus_per_node": 4}, [[(0,), (1,)], [(2,), (3,)]]),
        ({"gpus_per_node": 4, "gpus_per_rank": 2}, [[(0, 1), (2, 3)]]),
        ({"gpus_per_task": 4, "tasks_per_node": 2, "gpus_per_rank": 2}, [[(0, 1), (2, 3)], [(4, 5), (6, 7)]]),
        ({"gpus_per_node": 4, "ranks_per_node": 1}, [[(0, 1, 2, 3)]]),
        ({"device": "cuda", "ranks_per_node": 2}, [[(0,), (1,)]]),
    ],
)
def test_every_ranks_devices(keys, devices):
    shape = plan(nodes=2, **keys)
    assert shape.device == "cuda"
    assert [devices_by_task(shape, node, shape.gpus_per_node) for node in (0, 1)] == [devices, devices]
    ranks = [p.rank for node in (0, 1) for task in range(len(devices)) for p in placements(shape, node, task)]
    assert ranks == list(range(shape.world_size))


def test_devices_where_slurm_binds_gpus_to_tasks():
    assert devices_by_task(plan(gpus_per_task=2, tasks_per_node=2), 0, visible=2) == [[(0,), (1,)]] * 2
    assert devices_by_task(plan(gpus_per_task=1, tasks_per_node=4), 0, visible=1) == [[(0,)]] * 4


def test_too_few_visible_gpus():
    with pytest.raises(StartupError, match="4 ranks on this node need 1 GPU each, but torch sees 3"):
        devices_by_task(plan(gpus_per_node=4), 0, visible=3)


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ({}, "1 node x 1 task x 1 rank = 1 rank, on CPUs"),
        ({"nodes": 2, "ranks_per_node": 3}, "2 nodes x 1 task x 3 ranks = 6 ranks, on CPUs"),
        ({"tasks_per_node": 2}, "1 node x 2 tasks x 1 rank = 2 ranks, on CPUs"),
        (
            {"gpus_per_node": 2, "cpus_per_gpu": 5},
            "1 node x 1 task x 2 ranks = 2 ranks, 1 GPU each, 10 CPUs per task",
        ),
        (
            {"gpus_per_node": 1, "device": "cpu"},
            "1 node x 1 task x 1 rank = 1 rank, on CPUs (holding 1 GPU per node)",
        ),
    ],
)
def test_the_line_at_launch(keys, line):
    assert layout.describe(plan(**keys)) == line


@pytest.mark.parametrize(
    ("keys", "gpus", "expected"),
    [
        ({"gpus_per_node": 8}, 2, (2, 1, "cuda")),
        ({"gpus_per_node": 2}, 8, (2, 1, "cuda")),
        ({"gpus_per_node": 8, "gpus_per_rank": 4}, 2, (1, 2, "cuda")),
        ({"gpus_per_node": 4, "tasks_per_node": 4}, 0, (4, 0, "cpu")),
        ({"ranks_per_node": 3}, 2, (3, 0, "cpu")),
    ],
)
def test_fitting_to_one_machine(keys, gpus, expected):
    shape = layout.fit_to_machine(plan(nodes=4, **keys), gpus, must_use_gpus=False)
    assert (shape.world_size, shape.gpus_per_rank, shape.device) == expected
    assert shape.tasks == 1


def test_gpus_are_requested_per_node_and_once():
    per_task = directives(gpus_per_task=2, tasks_per_node=2, cpus_per_gpu=3, mem_per_gpu="8G")
    assert (per_task["gpus-per-node"], per_task["cpus-per-task"], per_task["mem-per-gpu"]) == (4, 6, "8G")
    assert not {"gpus-per-task", "cpus-per-gpu"} & per_task.keys()
    assert "gpus-per-node" not in directives(gres="gpu:a100:2", gpus_per_node=2)


def test_each_rank_gets_a_cpu_by_default():
    assert directives(gpus_per_node=8)["ntasks-per-node"] == 8
    assert "cpus-per-task" not in directives(gpus_per_node=8)
    assert directives(gpus_per_node=8, cpus_per_gpu=1)["ntasks-per-node"] == 1


def test_host_lists_are_lists_or_strings():
    asked = directives(nodes=3, nodelist="a[1-2],b", exclude=["c1", "d[01-03]"])
    assert (asked["nodelist"], asked["exclude"]) == ("a[1-2],b", "c1,d[01-03]")


def test_additional_parameters_win_and_can_remove():
    asked = directives(
        additional_parameters={"mail_type": "END", "time": "2-0", "no-requeue": True, "signal": None}
    )
    assert (asked["mail-type"], asked["time"], asked["no-requeue"]) == ("END", 2880, True)
    assert not {"requeue", "signal"} & asked.keys()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"gpus_per_node": 4, "tasks_per_node": 3}, "4 GPUs per node do not divide among 3 tasks"),
        ({"gpus_per_node": 4, "gpus_per_rank": 3}, "do not divide by hydra.launcher.gpus_per_rank=3"),
        ({"gpus_per_node": 4, "ranks_per_node": 8}, "do not divide by hydra.launcher.ranks_per_node=8"),
        (
            {"gpus_per_node": 4, "ranks_per_node": 2, "gpus_per_rank": 1},
            "needs 2 GPUs per node, but you ask for 4",
        ),
        (
            {"gpus_per_node": 4, "gpus_per_task": 1, "tasks_per_node": 2},
            "tasks_per_node=2 with gpus_per_task=1",
        ),
        ({"gpus_per_node": 4, "gres": "gpu:2"}, "contradicts gres=gpu:2"),
        ({"ranks_per_node": 3, "tasks_per_node": 2}, "3 ranks per node do not divide among 2 tasks"),
        ({"ranks_per_node": 10**9}, "past the limit of 1024"),
        ({"gpus_per_rank": 2}, "gpus_per_rank is set, but no GPUs are asked for"),
        ({"mem_per_gpu": "4G"}, "mem_per_gpu is set, but no GPUs"),
        ({"gpus_per_node": 2, "cpus_per_gpu": 2, "cpus_per_task": 3}, "contradicts cpus_per_task=3"),
        ({"mem_gb": 4, "mem_per_cpu": "1G"}, "mem_gb and mem_per_cpu both set the memory"),
        ({"mem": "-4G"}, "mem=-4G is no amount of memory"),
        ({"gres": "gpu:-1"}, "is no GPU request"),
        ({"nodes": 0}, "nodes=0 is too small"),
        ({"gpus_per_node": -1}, "gpus_per_node=-1 is too small"),
        ({"timeout_min": -5}, "timeout_min=-5 is too small"),
        ({"nodes": "two"}, "hydra.launcher.nodes"),
        ({"device": "tpu"}, "Use auto, cpu or cuda"),
        ({"nodes": 3, "nodelist": "n[1-2]"}, "names 2 of the 3 nodes"),
        ({"nodes": 2, "nodelist": ["n1", "n1"]}, "names 1 of the 2 nodes"),
        ({"nodelist": "n1", "exclude": "n[1-4]"}, "n1 is in hydra.launcher.nodelist and in exclude"),
        ({"exclude": "n[1-99999999999]"}, "more than 100,000 hosts"),
        ({"exclude": "n[1-"}, "not a list of host names"),
        ({"gpu_per_node": 1}, "Did you mean gpus_per_node?"),
        ({"additional_parameters": {"array": "0-3"}}, "cannot set --array"),
        ({"additional_parameters": {"x\ny": 1}}, "is no sbatch option"),
        ({"use_srun": False, "nodes": 2}, "can start only one task"),
        ({"submitit_folder": "/a\\b"}, "without a backslash"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        directives(**keys)


@pytest.mark.parametrize("port", [0, 70000, "30-20", "http", -1])
def test_bad_master_port(port):
    with pytest.raises(UsageError, match="is no port"):
        validation.master_ports(settings(master_port=port))


@pytest.mark.parametrize(
    "option", ["wckey", "output", "open-mode", "nodes", "cpus-per-task", "job-name", "chdir"]
)
def test_any_directive_can_be_removed(option):
    keys = {"ranks_per_node": 2, "additional_parameters": {option: None}}
    place = sbatch_request.Place(SweepRecord(Path("/s")), "/", "python")
    text = script.render(sbatch_request.make_request(settings(**keys), plan(**keys), (1, 1), place, []))
    assert f"#SBATCH --{option}" not in text
    assert "#SBATCH --time=60" in text


def test_a_file_of_excluded_nodes_is_read_at_submission(tmp_path):
    (tmp_path / "bad").write_text("# flaky since May\nn1  # its fan\nn[3-4],n6\n")
    assert directives(exclude=str(tmp_path / "bad"))["exclude"] == "n1,n[3-4],n6"
    assert directives(exclude=str(tmp_path / "absent"))["exclude"] == str(tmp_path / "absent")
