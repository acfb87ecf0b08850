"""Which GPUs and CPUs a rank gets."""

import pytest

from dist_runtime.protocol.devices import narrowed
from dist_runtime.record.plan import Layout
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.sweep.plan.validation import has_own_binding
from dist_runtime.system.numa import bindings, cpus_near

TWO_RANKS_OF_TWO_GPUS = Layout(1, 1, 2, 2, "cuda", None)


@pytest.mark.parametrize(
    ("env", "is_rocm", "own"),
    [
        ({}, False, "2,3"),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7", "ROCR_VISIBLE_DEVICES": "4,5,6,7"}, False, "6,7"),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, True, "6,7"),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6,7"}, True, "2,3"),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6,7", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}, True, "2,3"),
        ({"ROCR_VISIBLE_DEVICES": "6,7"}, True, "0,1"),
        ({"HIP_VISIBLE_DEVICES": "3,2,1,0", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}, True, "1,0"),
    ],
)
def test_narrowing_sets_what_torch_reads(env, is_rocm, own):
    names = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"] if is_rocm else ["CUDA_VISIBLE_DEVICES"]
    assert narrowed(env, TWO_RANKS_OF_TWO_GPUS, 1, is_rocm=is_rocm) == dict.fromkeys(names, own)


def cpus(start, stop):
    return frozenset(range(start, stop))


LOW, HIGH = cpus(0, 32), cpus(32, 64)


@pytest.mark.parametrize(
    ("allowed", "near", "expected"),
    [
        (cpus(0, 64), [HIGH, HIGH, LOW, LOW], [HIGH, HIGH, LOW, LOW]),
        (cpus(24, 40), [LOW, HIGH], [cpus(24, 32), cpus(32, 40)]),
        (cpus(0, 64), [LOW, LOW], [LOW, LOW]),
        (cpus(0, 8), [cpus(0, 64)] * 2, [cpus(0, 8)] * 2),
        (cpus(0, 8), [LOW, HIGH], [cpus(0, 8)] * 2),
        (cpus(0, 33), [LOW, HIGH], [cpus(0, 33)] * 2),
        (cpus(0, 64), [LOW, frozenset()], [cpus(0, 64)] * 2),
    ],
    ids=[
        "a whole node",
        "part of one",
        "GPUs on one socket",
        "one domain",
        "none near",
        "too few near",
        "unknown",
    ],
)
def test_binding(allowed, near, expected):
    assert bindings(allowed, near) == expected


def test_the_cpus_near_a_device(tmp_path):
    (tmp_path / "0000:17:00.0").mkdir()
    (tmp_path / "0000:17:00.0/local_cpulist").write_text("0-2,64-65\n")
    assert cpus_near("0000:17:00.0", tmp_path) == {0, 1, 2, 64, 65}
    assert cpus_near("0000:18:00.0", tmp_path) == set()


@pytest.mark.parametrize(
    ("keys", "env", "expected"),
    [
        ({"srun_args": ["--gpu-bind=none"]}, {}, False),
        ({"srun_args": ["--cpu-bind=none"]}, {}, True),
        ({"python": "numactl --interleave=all python"}, {}, True),
        ({"setup": ["export SLURM_CPU_BIND=cores"]}, {}, True),
        ({}, {"SLURM_CPU_BIND": "cores"}, True),
        ({}, {"SLURM_CPU_BIND": "quiet,mask_cpu:0x1", "SLURM_JOB_ID": "7"}, False),
    ],
)
def test_a_binding_of_the_users_own(keys, env, expected):
    assert has_own_binding(Settings(**keys), env) == expected
