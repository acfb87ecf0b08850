"""Snapshots in node memory, for which files stand in."""

import os
import signal
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_runtime import Checkpointer, init, load_checkpoint
from dist_runtime.compat.torch_versions import dtensor
from dist_runtime.rank.checkpoint import replicas, trigger, writers
from dist_runtime.system import memory
from support import slow, snapshots, training
from support.ranks import run_ranks, values_of
from support.training import counter, saved_steps

WRAPS = [training.ddp, pytest.param(training.fsdp, marks=training.FSDP_ON_CPUS)]


def sizes(folder):
    return [path.stat().st_size for path in folder.glob("memory-*")]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.timeout(1800)  # `many` starts 172 worlds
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


def count(dies_at=None, change=id, more=(), **options):
    """The step that it has gone on from."""
    snapshots.keep_in_files()
    checkpoints = Checkpointer({"model": (model := counter()), **dict(more)}, **options)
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


@pytest.mark.parametrize("options", [{}, {"every_steps": 3, "background": False}], ids=["snapshot", "save"])
def test_what_follows_the_last_batch_is_saved_though_a_crash_came_between(tmp_path, options):
    def run(dies):
        snapshots.keep_in_files()
        checkpoints = Checkpointer({"validations": (validations := torch.zeros(1))}, **options)
        for epoch, batches in checkpoints.epochs(range(3), 2):
            for _ in batches:
                checkpoints.step()
                writers.wait_for_all()
            if dies and epoch == 1:
                die()
            validations += 1
        load_checkpoint("checkpoints", {"validations": (saved := torch.zeros(1))})
        return batches.start, saved.item()

    run_ranks(1, tmp_path, lambda: run(dies=True))
    assert values_of(1, tmp_path, lambda: run(dies=False)) == [(3, 2)]


def test_a_later_training_goes_on_from_its_snapshot(tmp_path):
    def folds(dies_at):
        return count(directory="fold-0"), count(dies_at, directory="fold-1")

    run_ranks(1, tmp_path, lambda: folds(dies_at=7))
    assert values_of(1, tmp_path, lambda: folds(dies_at=None)) == [(10, 7)]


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


@pytest.mark.parametrize("ranks", [1, 2])
def test_weights_that_are_not_finite_are_not_rescued(tmp_path, ranks):
    def diverge(model):
        if model.bias.item() > 4 and os.environ["RANK"] == str(ranks - 1):
            model.weight.data.fill_(torch.nan)

    run_ranks(ranks, tmp_path, lambda: count(dies_at=7, change=diverge, every_steps=4))
    assert values_of(ranks, tmp_path, count) == [4] * ranks


@pytest.mark.parametrize(
    "apart", [range(4, 11), range(5), {1, 2, 3, 7, 8}], ids=["from then on", "until then", "twice"]
)
def test_each_rank_gets_its_own_back_though_they_differ_only_at_times(tmp_path, apart):
    def run(dies_at):
        def change(model):
            step = model.bias.item()
            seen.append(table.weight.item())
            table.weight.data.fill_(step + 100 * int(os.environ["RANK"]) * (step in apart))

        seen, table = [], counter()
        return count(dies_at, change, more={"table": table}), seen[0]

    run_ranks(2, tmp_path, lambda: run(dies_at=8))
    (step, of_first), (_, of_second) = values_of(2, tmp_path, lambda: run(dies_at=None))
    assert (step > 6, of_first, of_second) == (True, step, step + 100 * (step in apart))


@pytest.mark.parametrize("apart", [range(4), range(11)], ids=["alike again", "apart"])
def test_replicas_of_a_dtensor_that_were_apart_go_on_with_fewer_ranks_or_are_named(tmp_path, apart):
    def run(dies_at):
        def change(model):
            step = model.bias.item()
            seen.append(local.item())
            local.fill_(step + 100 * int(os.environ["RANK"]) * (step in apart))

        seen, local = [], torch.zeros(1)
        replicated = dtensor.DTensor.from_local(local, init_device_mesh("cpu", (init().world_size,)))
        return count(dies_at, change, more={"table": torch.nn.ParameterList([replicated])}), seen[0]

    for dies_at in (7, 9):  # the second attempt puts the first one's snapshot on the disk
        run_ranks(2, tmp_path, lambda: run(dies_at))  # noqa: B023
    for path in tmp_path.glob("memory-*"):
        path.unlink()
    (ending,) = run_ranks(1, tmp_path, lambda: run(dies_at=None))
    step, value = ending.value
    assert step > 4
    assert (value, "Not restored: 'table'" in ending.log[0]) == (
        (0, True) if step in apart else (step, False)
    )


def test_an_entry_that_differs_is_compared_again_only_for_the_disk(tmp_path):
    def run():
        compared, fingerprints, table = [], replicas.fingerprints, counter()
        replicas.fingerprints = lambda parts, size: compared.append(set(parts)) or fingerprints(parts, size)
        table.weight.data.fill_(int(os.environ["RANK"]))
        count(more={"table": table})
        return compared

    first, *between, last = values_of(2, tmp_path, run)[0]
    assert first == last == {"model", "table"}
    assert set(map(frozenset, between)) == {frozenset({"model"})}


@pytest.mark.parametrize("why", ["background=False", "no room"])
def test_without_snapshots_no_memory_is_taken(tmp_path, why):
    def run():
        if why == "no room":
            memory.available_bytes = lambda: 100
        count(dies_at=7, every_steps=4, background=None if why == "no room" else False)

    run_ranks(1, tmp_path, run)
    assert sizes(tmp_path) == [0, 0]
    assert values_of(1, tmp_path, count) == [4]


def test_the_first_save_gets_the_memory_for_the_second_in_the_background(tmp_path):
    run_ranks(1, tmp_path, lambda: count(dies_at=1, every_steps=1))
    assert [size > 0 for size in sizes(tmp_path)] == [True, True]


def test_memory_is_given_back_when_the_app_needs_more(tmp_path):
    def grow(model):
        if model.bias.item() == 5:
            assert all(os.path.getsize(f"memory-0-{each}") for each in range(2))
            memory.available_bytes = lambda: -(10**6)

    assert run_ranks(1, tmp_path, lambda: count(dies_at=9, change=grow))[0].exit_code == -signal.SIGKILL
    assert sizes(tmp_path) == [0, 0]


def test_memory_is_given_back_when_the_loop_ends(tmp_path):
    values_of(1, tmp_path, count)
    assert sizes(tmp_path) == [0, 0]


def test_arrays_count_towards_the_memory_that_a_snapshot_needs(tmp_path):
    def run():
        memory.available_bytes = lambda: 2**30
        count(dies_at=7, more={"replay": {"frames": np.zeros(2**27, np.uint8)}})

    run_ranks(1, tmp_path, run)
    assert sizes(tmp_path) == [0, 0]


def test_state_that_grows_at_every_step_has_snapshots(tmp_path):
    def grow(model):
        model.register_buffer("history", torch.zeros(1000 * int(model.bias.item())))

    run_ranks(1, tmp_path, lambda: count(dies_at=7, change=grow))
    assert values_of(1, tmp_path, count) == [7]


def test_state_that_one_rank_cannot_pickle_for_a_while_costs_only_the_snapshot(tmp_path):
    notes = {}

    def change(model):
        notes["pending"] = threading.Lock() if (model.bias.item(), os.environ["RANK"]) == (5, "1") else None

    assert values_of(2, tmp_path, lambda: count(change=change, more={"notes": notes})) == [0, 0]
    assert saved_steps(tmp_path / "checkpoints") == [10]


@pytest.mark.parametrize("background", [None, False], ids=["snapshots", "saves"])
def test_a_loader_that_has_yet_to_start_is_left_so(tmp_path, background):
    def order(**options):
        torch.manual_seed(0)
        loader, orders = StatefulDataLoader(range(20), batch_size=20, shuffle=True), []

        def change(model):
            torch.rand(1)
            if model.bias.item() == 8:
                orders.extend(batch.tolist() for batch in loader)

        count(change=change, more={"loader": loader}, **options)
        return orders, torch.rand(1).item()

    never = values_of(1, tmp_path, lambda: order(background=False, directory="never"))
    assert values_of(1, tmp_path, lambda: order(background=background, every_steps=3)) == never


def test_a_snapshot_for_which_the_ranks_waited_in_vain_puts_off_the_next(monkeypatch):
    agreement = Mock(held_s=0, must_stop=False, must_save=False, must_snapshot=False)
    agreement.want_snapshot.side_effect = lambda: setattr(agreement, "held_s", agreement.held_s + 10)
    monkeypatch.setattr(trigger.stopping, "listen", lambda: agreement)
    monkeypatch.setattr(trigger, "time", clock := Mock(monotonic=lambda: 0))
    timer = trigger.SaveTrigger(10**6, None, has_timer=True)
    timer.begin(0, with_snapshots=True)
    for second in range(10_000):
        clock.monotonic = lambda now=second: now
        timer.boundary(second)
    assert 0 < agreement.held_s <= 100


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
