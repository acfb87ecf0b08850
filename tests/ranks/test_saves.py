"""Whatever happens to a save or to its files, a whole checkpoint remains or we say that none does."""

import itertools
import json
import math
import os
import pickle
import resource
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

from dist_runtime import Checkpointer, init
from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import saving, trigger, writers
from dist_runtime.rank.checkpoint.host_buffer import HostBuffer
from dist_runtime.rank.checkpoint.serialisation import Staged
from dist_runtime.system import memory
from dist_runtime.worker.failures import describe_failure
from support import slow
from support.ranks import run_ranks, values_of


class Counter:
    """A model whose every weight is the number of steps done."""

    def __init__(self, size=8, **options):
        self.model = nn.ParameterList([torch.zeros(size) for _ in range(4)]).requires_grad_(False)
        self.checkpoints = Checkpointer({"model": self.model}, **options)
        self.first = self.checkpoints.restore()
        assert all((weights == self.first).all() for weights in self.model)

    def run(self, steps):
        for _ in range(steps):
            for weights in self.model:
                weights += 1
            self.checkpoints.step()
        return self.first


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def named(*steps):
    return [f"step-{step:09d}" for step in steps]


@pytest.mark.parametrize("background", [True, False])
def test_every_n_steps_and_only_the_newest_are_kept(tmp_path, background):
    values_of(2, tmp_path, lambda: Counter(every_steps=3, keep=3, background=background).run(13))
    assert saved(tmp_path) == named(6, 9, 12)
    assert values_of(2, tmp_path, lambda: Counter().first) == [12, 12]


def test_timed_saves_are_at_one_step_on_all_ranks(tmp_path):
    def run():
        counter = Counter(every_s=0.05, keep=100)
        enough = torch.zeros(1)
        while not enough:
            counter.run(1)
            enough += len(list(tmp_path.glob("checkpoints/step-*"))) >= 3
            torch.distributed.broadcast(enough, 0)

    values_of(3, tmp_path, run)
    assert values_of(3, tmp_path, lambda: Counter().first) == [int(saved(tmp_path)[-1][5:])] * 3


def test_the_interval_follows_the_cost_of_a_save():
    def chosen(stall_s, total_s):
        return trigger.interval_s(None, None, stall_s, total_s)

    assert [chosen(0, 0), chosen(2, 2), chosen(0.1, 20), chosen(60, 60)] == [30, 200, 200, 1800]
    assert trigger.interval_s(5, None, 1, 1) == math.inf
    assert trigger.interval_s(5, 7, 1, 1) == 7


@pytest.mark.parametrize("victim", [0, slow(1)])
def test_a_kill_at_any_stage_leaves_a_whole_checkpoint(tmp_path, victim):
    """The stages are all the points at which a save opens, makes, renames or removes anything."""

    def save_and_die(stage):
        counter = Counter(keep=1, background=False)
        counter.run(1)
        rank, stages, pids = init().rank, itertools.count(), [None, None]
        torch.distributed.all_gather_object(pids, os.getpid())

        def hook(event, _arguments):
            touches_files = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
            if touches_files and rank == victim and next(stages) == stage:
                for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
                    os.kill(pid, signal.SIGKILL)

        sys.addaudithook(hook)
        counter.checkpoints.save()

    values_of(2, tmp_path, lambda: save_and_die(None))
    step, gains = 1, set()
    for stage in itertools.count():
        endings = run_ranks(2, tmp_path, lambda stage=stage: save_and_die(stage))
        assert [ending.error for ending in endings] == [None, None], endings
        assert not any(ending.log for ending in endings)
        newest = int(max(tmp_path.glob("checkpoints/step-*")).name[5:])
        if endings[victim].exit_code == 0:
            break
        gains.add(newest - step)
        step = newest
    assert stage > 3
    assert gains == ({0, 1} if victim == 0 else {0})
    assert saved(tmp_path) == named(step + 1)


DAMAGES = {
    "truncated": lambda path: os.truncate(path / "__1_0.distcp", 100),
    "shard missing": lambda path: (path / "__0_0.distcp").unlink(),
    "rank file zeroed": lambda path: (path / "rank-1.pkl").write_bytes(
        bytes((path / "rank-1.pkl").stat().st_size)
    ),
    "rank's state garbled": lambda path: (path / "rank-1.pkl").write_bytes(
        (path / "rank-1.pkl").read_bytes().replace(b"ccollections", b"\xffcollections")
    ),
    "manifest garbled": lambda path: (path / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_newest_one_is_passed_over(tmp_path, damage):
    values_of(2, tmp_path, lambda: Counter(every_steps=2).run(4))
    damage(tmp_path / "checkpoints" / named(4)[0])
    endings = run_ranks(2, tmp_path, lambda: Counter(every_steps=1).run(1))
    assert [ending.value for ending in endings] == [2, 2]
    assert "Passing over the damaged checkpoint" in endings[0].log[0]
    assert saved(tmp_path)[1:] == named(2, 3)


def test_with_none_readable_it_never_starts_from_zero(tmp_path):
    values_of(2, tmp_path, lambda: Counter(every_steps=2).run(4))
    for path in tmp_path.glob("checkpoints/*"):
        DAMAGES["truncated"](path)
    for _ in range(2):
        for ending in run_ranks(2, tmp_path, lambda: Counter().first):
            assert "No checkpoint in" in str(ending.error)
            assert "__1_0.distcp has 100 of its" in str(ending.error)


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    values_of(1, tmp_path, lambda: Counter(every_steps=1).run(2))
    manifest = tmp_path / "checkpoints" / named(2)[0] / "manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    assert "Upgrade hydra-dist-launcher" in str(run_ranks(1, tmp_path, lambda: Counter().first)[0].error)
    assert saved(tmp_path) == named(1, 2)


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_is_reported_on_every_rank_and_keeps_the_previous_one(tmp_path, background):
    def run():
        counter = Counter(size=100_000, every_steps=1, keep=1, background=background)
        if init().rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        counter.run(2)

    values_of(2, tmp_path, lambda: Counter(size=100_000, every_steps=1).run(1))
    for ending in (endings := run_ranks(2, tmp_path, run)):
        assert isinstance(ending.error, CheckpointError)
        assert "Saving step 2" in str(ending.error)
        assert "failed on rank 1: OSError: [Errno 27] File too large" in str(ending.error)
    assert [describe_failure(ending.error, 0).kind for ending in endings] == ["echo", "exception"]
    assert saved(tmp_path) == named(1)


def test_a_background_save_that_fails_after_the_last_step_is_logged(tmp_path):
    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        Counter(size=100_000, every_steps=1, background=True).run(1)

    assert "File too large" in run_ranks(1, tmp_path, run)[0].log[0]


def test_training_goes_on_during_a_background_save_and_does_not_change_it(tmp_path):
    def run():
        trained_on, save = threading.Event(), saving.write_share
        saving.write_share = lambda *arguments: trained_on.wait() and save(*arguments)
        Counter(every_steps=5).run(9)
        trained_on.set()

    values_of(2, tmp_path, run)
    assert values_of(2, tmp_path, lambda: Counter().first) == [5, 5]


def test_replicated_state_is_copied_once_into_a_buffer_that_is_kept(tmp_path):
    def run():
        held, hold = [], HostBuffer.hold

        def spy(self, taken):
            copy = hold(self, taken)
            held.append({index.fqn: tensor.data_ptr() for index, tensor in copy.tensors.items()})
            return copy

        HostBuffer.hold = spy
        Counter(every_steps=1).run(2)
        return held

    (first, again), (other, _) = values_of(2, tmp_path, run)
    assert first == again
    assert (len(first), sorted([*first, *other])) == (2, ["model.0", "model.1", "model.2", "model.3"])


def _tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("per_rank", [(), ["model"]], ids=["found", "declared"])
@pytest.mark.parametrize(("build", "is_staged"), [(lambda: nn.Linear(4, 4), True), (_tied, False)])
def test_a_ranks_own_weights_are_saved_alike_from_the_buffer(tmp_path, per_rank, build, is_staged):
    def run():
        torch.manual_seed(init().rank)
        model, staged = build(), []
        optimizer = torch.optim.Adam(model.parameters())
        trained_on, write = threading.Event(), saving.write_share

        def train():
            model(torch.randn(4)).sum().backward()
            optimizer.step()

        def write_late(snapshot, *arguments):
            staged.append(isinstance(snapshot.own.get("model", snapshot.extras["differing"]), Staged))
            return trained_on.wait() and write(snapshot, *arguments)

        def save(background):
            state, folder = {"model": model, "optimizer": optimizer}, tmp_path / str(background)
            Checkpointer(
                state, per_rank=per_rank, every_steps=1, background=background, directory=folder
            ).step()

        train()
        save(background=False)
        saving.write_share = write_late
        save(background=True)
        train()
        trained_on.set()
        writers.wait_for_all()
        return staged

    assert values_of(2, tmp_path, run)[1] == [is_staged]
    direct, copied = (
        pickle.loads((tmp_path / name / named(1)[0] / "rank-1.pkl").read_bytes())
        for name in ("False", "True")
    )
    assert (copied["own"], copied["differing"]) == (direct["own"], direct["differing"])


def test_where_memory_is_short_it_saves_in_the_foreground(tmp_path):
    def run():
        memory.available_bytes = lambda: 100
        save = saving.write_share
        saving.write_share = lambda *arguments: time.sleep(0.2) or save(*arguments)
        Counter(every_steps=1).run(1)
        return saved(tmp_path)

    assert values_of(1, tmp_path, run) == [named(1)]


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/job/step",
            "memory/job",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_memory_counts_the_jobs_limit(tmp_path, line, folder, names):
    limit, usage, cache = names
    (tmp_path / folder / "step").mkdir(parents=True)
    for name, text in {limit: "1000", usage: "700", "memory.stat": f"{cache} 50"}.items():
        (tmp_path / folder / name).write_text(text)
    (tmp_path / "own").write_text(line)
    assert memory.available_bytes(tmp_path / "own", tmp_path) == 350


class Unloadable:
    """Its state saves, and raises as it is unpickled."""

    def state_dict(self):
        return {"count": _Raises()}

    def load_state_dict(self, state):
        raise AssertionError("unpickling should have failed")


class _Raises:
    def __reduce__(self):
        return int, ("not a number",)


def test_an_error_in_the_code_that_reads_is_not_taken_for_damage(tmp_path):
    values_of(1, tmp_path, lambda: Checkpointer({"own": Unloadable()}).save())
    error = run_ranks(1, tmp_path, lambda: Checkpointer({"own": Unloadable()}).restore())[0].error
    assert "failed on rank 0: ValueError: invalid literal" in str(error)
    assert saved(tmp_path) == named(0)


def test_a_ranks_own_state_counts_against_the_memory_for_a_background_save(tmp_path):
    def run():
        memory.available_bytes = lambda: 100
        writers.start = None
        Counter(every_steps=1, per_rank=["model"]).run(1)

    values_of(1, tmp_path, run)
    assert saved(tmp_path) == named(1)
