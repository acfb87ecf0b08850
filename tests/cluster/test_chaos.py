"""Seeded random faults. CI throws a few; `scripts/chaos` throws a hundred."""

import contextlib
import functools
import itertools
import random
import tempfile
from collections import Counter

import pytest

from support import chaos, wait_for
from support.chaos import FAULTS, SEED
from support.disks import small_disk
from support.lab import Lab
from support.project import NO_TORCH, Project
from support.ranks import values_of

NODES = [f"node0{number}" for number in range(1, 7)]
KEYS = (
    "ranks_per_node=2 partition=grace exclusive=true hang_timeout_s=20 max_restarts=30 max_num_timeout=1000"
)
KEYS += " mem=2G"
PACKED = pytest.param("runs_at_once=2 runs_per_job=3", 6, 2, id="packed", marks=pytest.mark.slow)
ENV = {"TMPDIR": "/var/tmp", "OMP_NUM_THREADS": "1"}  # as the unbroken run has; BatchNorm's sums depend on it


@pytest.mark.timeout(400 + 100 * FAULTS)
@pytest.mark.parametrize(
    ("keys", "runs", "ranks"), [pytest.param("nodes=2", 1 + chaos.IS_LONG, 4, id="alone"), PACKED]
)
def test_every_run_ends_with_the_same_weights(lab_is_available, tmp_path, keys, runs, ranks):
    ended_by, left = Counter(), []
    # No GPUs: SLURM 22.05 leaks them when a node dies just as its job is preempted.
    options = ["--nodes", str(len(NODES)), "--gpus", "0", *["--memory"] * chaos.HAS_MEMORY_LIMITS]
    with small_disk(tmp_path / "disk") as disk, Lab(*options) as lab:
        thrower = chaos.Chaos(lab, random.Random(SEED), ranks, is_packed="runs_at_once" in keys)
        for number in itertools.takewhile(lambda _: thrower.kinds.total() < FAULTS, itertools.count()):
            with contextlib.closing(Project(tmp_path / str(number), "dist_slurm", lab.prefix)) as project:
                (disk / str(number)).mkdir()
                (project.path / "sweep").symlink_to(disk / str(number))
                project.app(chaos.APP)
                sweep = project.sweep(f"{KEYS} {keys}", f"x=range({runs})", f"+recipe={SEED + number}", **ENV)
                thrower.torment(project, sweep, runs, FAULTS)
                sweep.succeeds()
                thrower.finish_repairs()
                assert project.values() == [
                    unbroken(index % 2, SEED + number, ranks) for index in range(runs)
                ]
                attempts = [attempt for index in range(runs) for attempt in project.status(index).attempts]
                blamed = [(node, each) for each in attempts for node in each.lost_hosts]
                assert [pair for pair in blamed if not thrower.was_harmed(*pair)] == []
                assert not list(project.path.glob("sweep/.dist/bad-nodes/*"))
                left += files_left(lab, project)
                ended_by.update(attempt.ended_by for attempt in attempts)
    print(
        f"\nSeed {SEED}: {FAULTS} faults, {ended_by['completed']} runs, all with the unbroken run's weights"
    )
    for name, counts in (("Faults", thrower.kinds), ("Moments", thrower.moments), ("Attempts", ended_by)):
        print(f"{name}: {dict(counts.most_common())}")
    assert not left


@functools.cache
def unbroken(index, recipe, ranks):
    with tempfile.TemporaryDirectory() as folder:
        return values_of(ranks, folder, lambda: chaos.train(index, recipe))[0]


def files_left(lab, project):
    wait_for(lambda: not lab.run("squeue", "-h"), "the queue to empty")
    # Where a supervisor and its fork server were killed together, it takes the node's next job to tidy up.
    if chaos.IS_LONG:
        project.app("pass")
        project.sweep(f"nodes={len(NODES)} {NO_TORCH}", "hydra.sweep.dir=next", **ENV).succeeds()
        wait_for(lambda: not lab.run("squeue", "-h"), "the queue to empty")
    project.assert_no_process_left()
    hidden = (path for path in project.path.glob("sweep/**/.*") if "/.dist/code/" not in str(path))
    drafts = [path for path in hidden if path.name not in (".dist", ".hydra", ".submitit", ".metadata")]
    # torch keeps its compiler's cache there.
    find = ["find", "/var/tmp", "/dev/shm", "-mindepth", "1", "-not", "-name", "torchinductor_*"]
    on_nodes = [lab.on(node, *find, "-print", "-delete") for node in NODES]
    return [*drafts, *project.path.glob("sweep/.dist/**/meeting-*"), *filter(None, on_nodes)]
