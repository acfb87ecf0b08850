"""Seeded random faults. CI throws a few; `scripts/chaos` throws a hundred."""

import contextlib
import itertools
import random
from collections import Counter

import pytest

from support import chaos, training, wait_for
from support.chaos import FAULTS, SEED
from support.interruptions import endings
from support.lab import Lab
from support.project import Project
from support.ranks import values_of

RUNS = 2 if FAULTS > 10 else 1
NODES = [f"node0{number}" for number in range(1, 7)]
KEYS = "nodes=2 ranks_per_node=2 partition=grace exclusive=true hang_timeout_s=20 max_restarts=30 max_num_timeout=1000"


@pytest.mark.timeout(400 + 100 * FAULTS)
def test_every_run_ends_with_the_same_weights(lab_is_available, tmp_path):
    weights = values_of(4, tmp_path, lambda: training.train(loading={"num_workers": 1}, epochs=chaos.EPOCHS))[
        0
    ]
    ended_by, left = Counter(), []
    # No GPUs: SLURM 22.05 leaks them when a node dies just as its job is preempted.
    with Lab("--nodes", str(len(NODES)), "--gpus", "0") as lab:
        thrower = chaos.Chaos(lab, random.Random(SEED))
        for number in itertools.takewhile(lambda _: thrower.kinds.total() < FAULTS, itertools.count()):
            with contextlib.closing(Project(tmp_path / str(number), "dist_slurm", lab.prefix)) as project:
                project.app(chaos.APP)
                sweep = project.sweep(KEYS, f"x=range({RUNS})", TMPDIR="/var/tmp")
                thrower.torment(project, sweep, RUNS, FAULTS)
                sweep.succeeds()
                thrower.finish_repairs()
                assert project.values() == [weights] * RUNS
                left += files_left(lab, project)
                ended_by.update(ending for index in range(RUNS) for ending in endings(project, index))
    print(
        f"\nSeed {SEED}: {FAULTS} faults, {ended_by['completed']} runs, all with the unbroken run's weights"
    )
    for name, counts in (("Faults", thrower.kinds), ("Moments", thrower.moments), ("Attempts", ended_by)):
        print(f"{name}: {dict(counts.most_common())}")
    assert not left


def files_left(lab, project):
    wait_for(lambda: not lab.run("squeue", "-h"), "the queue to empty")
    project.assert_no_process_left()
    hidden = (path for path in project.path.glob("sweep/**/.*") if "/.dist/code/" not in str(path))
    drafts = [path for path in hidden if path.name not in (".dist", ".hydra", ".submitit", ".metadata")]
    # torch keeps its compiler's cache there.
    find = ["find", "/var/tmp", "/dev/shm", "-mindepth", "1", "-not", "-name", "torchinductor_*"]
    on_nodes = [lab.on(node, *find, "-print", "-delete") for node in NODES]
    return [*drafts, *project.path.glob("sweep/.dist/runs/*/meeting-*"), *filter(None, on_nodes)]
