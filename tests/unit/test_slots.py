"""What a job with several slots asks for, and what is refused."""

import pytest

from dist_runtime.errors import UsageError
from dist_runtime.protocol import devices
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Layout, Slots
from dist_runtime.sweep.plan import layout, slots
from dist_runtime.sweep.plan.validation import parse_settings
from dist_runtime.sweep.submit import sbatch_request
from dist_runtime.system import numa


def settings_of(keys):
    return parse_settings({"submitit_folder": "logs", "name": "app", **keys})


def directives(keys, tmp_path):
    settings = settings_of(keys)
    shape, its_slots = slots.on_a_cluster(settings, layout.plan_layout(settings))
    place = sbatch_request.Place(SweepRecord(tmp_path), "/", "python")
    return sbatch_request.make_request(settings, shape, (1, 1), place, [], its_slots).directives


@pytest.mark.parametrize(
    ("keys", "asked"),
    [
        (
            {"gpus_per_node": 1, "cpus_per_task": 3, "mem_gb": 5, "runs_per_gpu": 2},
            {"gpus-per-node": 2, "cpus-per-task": 12, "mem": "20GB", "ntasks-per-node": 1},
        ),
        ({"gres": "gpu:a100:2,nvme:10G", "mem": "500M"}, {"gres": "gpu:a100:8,nvme:40G", "mem": "2000M"}),
        (
            {"gres": "gpu", "cpus_per_gpu": 2, "mem_per_gpu": "8G", "runs_per_gpu": 4},
            {"gres": "gpu:1", "cpus-per-task": 8, "mem-per-gpu": "32G"},
        ),
        (
            {"gpus_per_task": 1, "tasks_per_node": 2, "cpus_per_task": 2},
            {"gpus-per-node": 8, "cpus-per-task": 16},
        ),
        ({"gres": "gpu:1,gpumem:10G", "runs_per_gpu": 2}, {"gres": "gpu:2,gpumem:20G"}),
        ({"mem_per_cpu": "1G", "ranks_per_node": 2}, {"mem-per-cpu": "1G", "ntasks-per-node": 8}),
    ],
)
def test_a_job_asks_for_what_all_its_runs_need(tmp_path, keys, asked):
    assert directives({**keys, "runs_at_once": 4}, tmp_path).items() >= asked.items()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"runs_at_once": 2, "nodes": 2}, "Runs of 2 nodes cannot go side by side"),
        ({"runs_at_once": 2, "runs_per_gpu": 2}, "these have no GPU"),
        ({"runs_at_once": 2, "runs_per_gpu": 2, "gpus_per_node": 2}, "these have 2 GPUs"),
        ({"runs_at_once": 3, "runs_per_gpu": 2, "gpus_per_node": 1}, "multiple of 2"),
        ({"runs_per_gpu": 2, "gpus_per_node": 1}, "multiple of 2"),
        ({"runs_at_once": "auto"}, "only with dist_local"),
        ({"runs_at_once": 0}, "Give 1 or more, or auto"),
        ({"runs_at_once": 2.5}, "Give 1 or more, or auto"),
        ({"runs_at_once": 10**30}, "Set it to 256 or less"),
        ({"runs_at_once": 2, "gres": "shard:1"}, "share it with runs_per_gpu"),
        ({"runs_at_once": 2, "master_port": 29500}, "too few ports"),
    ],
)
def test_refusals(tmp_path, keys, words):
    with pytest.raises(UsageError, match=words):
        directives(keys, tmp_path)


def on_machine(keys, gpus):
    settings = settings_of(keys)
    asked = layout.plan_layout(settings)
    fitted = layout.fit_to_machine(asked, gpus, must_use_gpus=False)
    return slots.on_this_machine(settings, asked, fitted, gpus=gpus, cpus=16, runs=12)


@pytest.mark.parametrize(
    ("keys", "gpus", "fitted"),
    [
        ({"gpus_per_node": 1}, 8, Slots(8)),
        ({"gpus_per_node": 3}, 8, Slots(2)),
        ({"gpus_per_node": 1, "runs_per_gpu": 3}, 2, Slots(6, 3)),
        ({"gpus_per_node": 1, "runs_per_gpu": 3, "cpus_per_task": 4}, 0, Slots(4)),
        ({"ranks_per_node": 2}, 0, Slots(8)),
        ({}, 0, Slots(12)),
    ],
)
def test_auto_fits_the_gpus_or_else_the_cores(keys, gpus, fitted):
    assert on_machine({**keys, "runs_at_once": "auto"}, gpus) == fitted


def test_more_slots_than_this_machine_has_gpus_are_refused():
    with pytest.raises(UsageError, match="Set it to 2 or to auto"):
        on_machine({"gpus_per_node": 1, "runs_at_once": 3}, gpus=2)


def test_slots_take_turns_at_the_gpus_that_the_job_may_use():
    env, one = {"CUDA_VISIBLE_DEVICES": "5,GPU-a"}, Layout(1, 1, 1, 1, "cuda", None)
    seen = [devices.of_slot(env, one, Slots(4, 2), slot)["CUDA_VISIBLE_DEVICES"] for slot in range(4)]
    assert seen == ["5", "GPU-a", "5", "GPU-a"]
    assert [Slots(4, 2).place_of(slot) for slot in range(4)] == [0, 2, 1, 3]


def test_a_cores_threads_go_to_one_slot(tmp_path):
    for cpu in range(8):
        (folder := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (folder / "physical_package_id").write_text(str(cpu % 4 // 2))
        (folder / "core_id").write_text(str(cpu % 2))
    assert numa.divide(range(8), 2, tmp_path) == [[0, 4, 1, 5], [2, 6, 3, 7]]


@pytest.mark.parametrize(("gpus", "n_jobs", "loads"), [(2, 3, [2, 1]), (8, 4, [1] * 4), (2, 9, [2, 2])])
def test_a_local_search_has_its_trials_at_once_and_spreads_them_over_the_gpus(gpus, n_jobs, loads):
    settings = settings_of({"gpus_per_node": 1, "runs_per_gpu": 2})
    shape = layout.plan_layout(settings)
    found = slots.for_a_search_here(settings, shape, shape, gpus=gpus, cpus=8, n_jobs=n_jobs)
    assert [len(found.on_gpus_of(slot)) for slot in range(found.gpus(shape))] == loads
    assert sorted(map(found.place_of, range(found.count))) == list(range(sum(loads)))
