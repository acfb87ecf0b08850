"""Snapshots in node memory, for which files stand in."""

import os
import signal

import pytest
import torch

from dist_runtime import Checkpointer
from dist_runtime.rank.checkpoint import trigger, writers
from dist_runtime.system import memory
from support import slow, snapshots, training
from support.ranks import run_ranks, values_of
from support.training import counter, saved_steps

WRAPS = [training.ddp, pytest.param(training.fsdp, marks=training.FSDP_ON_CPUS)]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("lines", [(130, 230), slow(range(0, 2 * snapshots.LINES, 7))], ids=["few", "many"])
def test_a_kill_at_any_instant_of_a_snapshot_ends_in_the_same_weights(tmp_path, wrap, lines):
    (whole, _) = values_of(2, tmp_path, lambda: training.train(wrap=wrap, epochs=4))
    for number, line in enumerate(lines):
        (folder := tmp_path / str(line)).mkdir()
        rank, options = number % 2, {"wrap": wrap, "epochs": 4}
        killed = run_ranks(2, folder, lambda: snapshots.killed_in_a_snapshot(rank, line, **options))  # noqa: B023
        assert (killed[rank].exit_code, saved_steps(folder / "checkpoints")) == (-signal.SIGKILL, [])
        (digest, first), _ = values_of(2, folder, lambda: snapshots.train(**options))  # noqa: B023
        assert (digest, first > 5) == (whole, True)
        assert saved_steps(folder / "checkpoints") == [first - 1, 16]


def count(dies_at=None, change=id, **options):
    """The step that it has gone on from."""
    snapshots.keep_in_files()
    checkpoints = Checkpointer({"model": (model := counter())}, **options)
    first = checkpoints.restore()
    for step in checkpoints.steps(10):
        assert model.bias.item() == step
        model.bias.data += 1
        torch.distributed.barrier()
        writers.wait_for_all()
        if step == dies_at:
            die()
        change(model)
        checkpoints.step()
    return first


def test_a_restart_that_fails_before_its_first_step_falls_back_to_the_disk(tmp_path):
    run_ranks(1, tmp_path, lambda: count(dies_at=7, every_steps=4))
    assert run_ranks(1, tmp_path, lambda: count(dies_at=7, every_steps=4))[0].exit_code == -signal.SIGKILL
    assert saved_steps(tmp_path / "checkpoints") == [4]
    assert values_of(1, tmp_path, count) == [4]
    assert not list(tmp_path.glob("checkpoints/.draft*"))


def test_what_was_rescued_is_on_disk_after_one_step(tmp_path):
    run_ranks(1, tmp_path, lambda: count(dies_at=6))
    run_ranks(1, tmp_path, lambda: count(dies_at=7))
    assert saved_steps(tmp_path / "checkpoints") == [6]


def scribble(folder):
    for path in folder.glob("memory-1-*"):
        with path.open("r+b") as file:
            file.seek(4096)
            file.write(b"\xff")


@pytest.mark.parametrize(
    "harm",
    [scribble, lambda folder: [path.unlink() for path in folder.glob("memory-1-*")]],
    ids=["damaged", "gone"],
)
def test_a_snapshot_that_one_rank_lacks_is_not_used(tmp_path, harm):
    run_ranks(2, tmp_path, lambda: count(dies_at=8, every_steps=5))
    harm(tmp_path)
    assert values_of(2, tmp_path, count) == [5, 5]


def test_weights_that_are_not_finite_are_not_rescued(tmp_path):
    def diverge(model):
        model.weight.data.fill_(torch.nan if model.bias.item() > 4 else 1)

    run_ranks(1, tmp_path, lambda: count(dies_at=7, change=diverge, every_steps=4))
    assert values_of(1, tmp_path, count) == [4]


@pytest.mark.parametrize("why", ["background=False", "no room"])
def test_without_snapshots_no_memory_is_taken(tmp_path, why):
    def run():
        if why == "no room":
            memory.available_bytes = lambda: 100
        count(dies_at=7, every_steps=4, background=None if why == "no room" else False)

    run_ranks(1, tmp_path, run)
    assert [path.stat().st_size for path in tmp_path.glob("memory-*")] == [0, 0]
    assert values_of(1, tmp_path, count) == [4]


def test_memory_is_given_back_when_the_app_needs_more(tmp_path):
    def grow(model):
        if model.bias.item() == 5:
            assert all(os.path.getsize(f"memory-0-{each}") for each in range(2))
            memory.available_bytes = lambda: -(10**6)

    values_of(1, tmp_path, lambda: count(change=grow))
    assert [path.stat().st_size for path in tmp_path.glob("memory-*")] == [0, 0]


def test_checkpointers_that_take_turns_come_back_from_one_moment(tmp_path):
    def run(dies_at):
        snapshots.keep_in_files()
        both = [Checkpointer({name: counter()}, every_steps=20) for name in ("critic", "generator")]
        firsts = [each.restore() for each in both]
        for step in range(firsts[1], 30):
            for each in both:
                writers.wait_for_all()
                each.step()
                if step == dies_at:
                    die()
        return firsts

    run_ranks(1, tmp_path, lambda: run(dies_at=25))
    assert values_of(1, tmp_path, lambda: run(dies_at=None)) == [[20, 20]]


def test_snapshots_take_a_hundredth_of_the_time_at_most_and_less_while_nothing_crashes():
    assert trigger.snapshot_interval_s(0.5, 0) == 50
    assert trigger.snapshot_interval_s(0.005, 0) < 1 < 20 < trigger.snapshot_interval_s(0.005, 86_400)
