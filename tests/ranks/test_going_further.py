"""Beginning from another run's checkpoint, keeping one apart, and loading a part of one."""

import errno
import json
import os
import socket
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler

from dist_runtime import Checkpointer, load_checkpoint
from dist_runtime.errors import CheckpointError
from dist_runtime.rank.checkpoint import occupancy, trainings
from support import training, wait_for
from support.ranks import run_ranks, values_of
from support.training import counter, digest, make_net, saved_steps

SCHEDULERS = {
    "none": lambda optimizer, steps: None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(
        optimizer, optimizer.param_groups[0]["lr"], steps
    ),
    "warm-up": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
            lr_scheduler.CosineAnnealingLR(optimizer, steps),
        ],
        [2],
    ),
    "chained": lambda optimizer, steps: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(optimizer, 0.01, total_iters=2), lr_scheduler.ExponentialLR(optimizer, 0.9)]
    ),
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: step / 10),
    "linear decay": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
}


def train(folder, *, steps, lr=0.1, decay=0.0, kind="none", seed=0, extra=(), **options):
    """The learning rate, the weight decay and a random number of each step that it does, and the log."""

    def run():
        torch.manual_seed(seed)
        model, seen = counter(), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=decay)
        scheduler = SCHEDULERS[kind](optimizer, steps)
        state = {"model": model, "optimizer": optimizer, **dict(extra)} | (
            {"scheduler": scheduler} if scheduler else {}
        )
        checkpoints = Checkpointer(state, **options)
        for _ in checkpoints.steps(steps):
            seen.append(
                (
                    optimizer.param_groups[0]["lr"],
                    optimizer.param_groups[0]["weight_decay"],
                    torch.rand(1).item(),
                )
            )
            model(torch.ones(1)).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()
            checkpoints.step()
        return seen

    folder.mkdir(exist_ok=True)
    (ending,) = run_ranks(1, folder, run)
    if ending.error:
        raise ending.error
    return ending.value, "\n".join(ending.log)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_fork_goes_on_with_the_settings_that_its_app_has(tmp_path, kind):
    train(tmp_path / "source", steps=4, kind=kind)
    before, new = contents(tmp_path / "source"), {"steps": 8, "lr": 0.03, "decay": 0.5, "kind": kind}
    forked, _ = train(tmp_path / "fork", start_from=tmp_path / "source", **new)
    assert forked == train(tmp_path / "unbroken", **new)[0][4:]
    assert (contents(tmp_path / "source"), saved_steps(tmp_path / "fork/checkpoints")) == (before, [8])


def test_only_a_longer_lambda_schedule_takes_effect_at_once(tmp_path):
    train(tmp_path / "source", steps=4, kind="linear decay")
    forked, _ = train(tmp_path / "fork", start_from=tmp_path / "source", steps=8, kind="linear decay")
    assert forked[0][0] == 0.05


def linear(optimizer):
    return lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)


@pytest.mark.parametrize(
    ("warm_up", "changes"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda at: (1 + at) / 4), {"lr": 0.05}),
        (lambda optimizer: lr_scheduler.SequentialLR(optimizer, [linear(optimizer)], []), {"lr": 0.05}),
        (lambda optimizer: lr_scheduler.ChainedScheduler([linear(optimizer)]), {"lr": 0.05}),
        (linear, {"gamma": 0.5}),
    ],
    ids=["lambda", "sequential", "chained", "linear"],
)
def test_a_change_keeps_the_decay_of_schedulers_that_step_at_different_paces(tmp_path, warm_up, changes):
    def run(steps, directory, start_from=None, lr=0.1, gamma=0.1):
        optimizer = torch.optim.SGD(counter().parameters(), lr=lr)
        state = {
            "sgd": optimizer,
            "warm-up": warm_up(optimizer),
            "decay": lr_scheduler.StepLR(optimizer, 1, gamma),
        }
        for step in Checkpointer(state, directory=directory, start_from=start_from).steps(steps):
            if step < 3:
                state["warm-up"].step()
            elif step % 4 == 3:
                state["decay"].step()
        return optimizer.param_groups[0]["lr"]

    values_of(1, tmp_path, lambda: run(9, "source"))
    forked = values_of(1, tmp_path, lambda: run(14, "fork", "source", **changes))
    assert forked == pytest.approx(values_of(1, tmp_path, lambda: run(14, "unbroken", **changes)))


@pytest.mark.parametrize("steps", [4, 5])
def test_a_fork_with_no_step_left_is_warned_of(tmp_path, steps):
    def fork():
        list(Checkpointer({"model": counter()}, directory="fork", start_from="checkpoints").steps(steps))
        trainings.current().warn_of_last_steps()

    train(tmp_path, steps=4)
    (ending,) = run_ranks(1, tmp_path, fork)
    assert (ending.error, "no step left" in str(ending.log)) == (None, steps == 4)


def test_a_new_peak_scales_a_warmed_up_rate_beside_a_plateau_and_amsgrad_is_named(tmp_path):
    def run(steps, options, **settings):
        optimizer = torch.optim.Adam(counter().parameters(), **settings)
        state = {
            "optimizer": optimizer,
            "warm-up": lr_scheduler.LambdaLR(optimizer, lambda at: min(1, at / 2)),
        }
        for _ in Checkpointer(
            state | {"plateau": lr_scheduler.ReduceLROnPlateau(optimizer)}, **options
        ).steps(steps):
            rate = optimizer.param_groups[0]["lr"]
            state["warm-up"].step()
        return rate

    (tmp_path / "fork").mkdir()
    values_of(1, tmp_path, lambda: run(4, {}, lr=0.1))
    (ending,) = run_ranks(
        1, tmp_path / "fork", lambda: run(5, {"start_from": tmp_path}, lr=0.001, amsgrad=True)
    )
    assert (ending.value, "optimizer.0.amsgrad=True" in str(ending.log)) == (pytest.approx(0.001), True)


@pytest.mark.parametrize("place", ["first/checkpoints", "fixed"])
def test_what_training_has_changed_before_a_checkpointer_began_is_no_change_of_the_users(tmp_path, place):
    def run(steps):
        optimizer = torch.optim.SGD(counter().parameters(), lr=0.1)
        scheduler = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)
        checkpoints = Checkpointer(
            {"optimizer": optimizer, "scheduler": scheduler}, directory=tmp_path / place
        )
        for _ in range(checkpoints.restore() if steps > 2 else 0, steps):
            optimizer.step()
            scheduler.step()
            checkpoints.step()
        checkpoints.save()
        return optimizer.param_groups[0]["lr"]

    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    values_of(1, tmp_path / "first", lambda: run(2))
    assert values_of(1, tmp_path / "second", lambda: run(5)) == [pytest.approx(0.1)]


def test_a_named_save_does_not_replace_another_runs(tmp_path):
    def run():
        (checkpoints := Checkpointer({}, directory=tmp_path / "first/checkpoints")).restore()
        checkpoints.save(name="best")

    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    values_of(1, tmp_path / "first", run)
    assert "pass it as start_from" in str(run_ranks(1, tmp_path / "second", run)[0].error)


def test_a_checkpoint_of_an_earlier_release_forks_too(tmp_path):
    def old():
        from dist_runtime.rank.checkpoint.hyperparameters import Hyperparameters

        Hyperparameters.values = property(lambda _: None, lambda *_: None)
        torch.initial_seed = lambda: 2**40
        optimizer = torch.optim.AdamW((model := counter()).parameters(), lr=0.1, weight_decay=0)
        scheduler = SCHEDULERS["cosine"](optimizer, 4)
        for _ in Checkpointer({"model": model, "optimizer": optimizer, "scheduler": scheduler}).steps(4):
            optimizer.step()
            scheduler.step()

    values_of(1, tmp_path, old)
    new = {"steps": 8, "lr": 0.03, "kind": "cosine"}
    forked, unbroken = (
        train(tmp_path / "fork", start_from=tmp_path, **new)[0],
        train(tmp_path / "whole", **new)[0],
    )
    assert [each[0] for each in forked] == [each[0] for each in unbroken[4:]]


def test_a_fork_with_no_change_equals_the_longer_run_and_resumes_from_its_own_checkpoints(tmp_path):
    for name in ("source", "fork", "whole"):
        (tmp_path / name).mkdir()
    values_of(2, tmp_path / "source", lambda: training.train(epochs=1))
    one = next((tmp_path / "source/checkpoints").glob("step-*"))
    values_of(2, tmp_path / "fork", lambda: training.train(epochs=2, start_from=one))
    forked = values_of(2, tmp_path / "fork", lambda: training.train(start_from=tmp_path / "gone"))
    assert forked == values_of(2, tmp_path / "whole", training.train)


def test_a_fork_with_another_seed_draws_other_numbers_and_other_changes_are_named(tmp_path):
    train(tmp_path / "source", steps=2, extra={"limits": {"clip": 1.0}})
    options = {"steps": 3, "start_from": tmp_path / "source/checkpoints", "extra": {"limits": {"clip": 2.0}}}
    (same, log), (other, _) = train(tmp_path / "a", **options), train(tmp_path / "b", seed=1, **options)
    assert same != other
    assert "changed limits.clip=2.0 (it was 1.0), which the checkpoint undoes" in log


def test_a_restart_keeps_its_checkpoints_settings_and_names_the_change(tmp_path):
    train(tmp_path, steps=2)
    seen, log = train(tmp_path, steps=3, lr=0.5)
    assert (seen[0][0], "changed optimizer.0.lr" in log) == (0.1, True)


@pytest.mark.parametrize(("path", "words"), [("nowhere", "does not exist"), (".", "holds no checkpoint")])
def test_a_path_with_no_checkpoint_is_an_error(tmp_path, path, words):
    with pytest.raises(CheckpointError, match=words):
        train(tmp_path / "fork", steps=1, start_from=tmp_path / path)
    with pytest.raises(CheckpointError, match=words):
        load_checkpoint(tmp_path / path, {})


def test_writing_into_a_finished_runs_folder_is_warned_of_and_deletes_nothing(tmp_path):
    train(tmp_path / "first", steps=2)
    theirs = tmp_path / "first/checkpoints"
    assert "has no step left to do" in train(tmp_path / "second", steps=2, directory=theirs)[1]
    seen, log = train(tmp_path / "third", steps=8, lr=0.5, directory=theirs, every_steps=1, keep=1)
    assert (seen[0][0], "pass it as start_from" in log, saved_steps(theirs)) == (0.5, True, [2, 8])


def test_a_second_live_run_on_one_directory_is_stopped(tmp_path):
    def first():
        checkpoints = Checkpointer({}, directory=tmp_path / "shared")
        for _ in checkpoints.steps(1):
            (tmp_path / "trains").touch()
            wait_for((tmp_path / "go").exists, "the second run")

    (running := threading.Thread(target=values_of, args=[1, tmp_path, first])).start()
    wait_for((tmp_path / "trains").exists, "the first run")
    with pytest.raises(CheckpointError, match="Give each run its own directory"):
        train(tmp_path / "second", steps=1, directory=tmp_path / "shared")
    (tmp_path / "go").touch()
    running.join()
    assert os.listdir(tmp_path / "shared") == ["step-000000001"]
    assert not list(tmp_path.glob(".shared.*"))


def test_a_run_that_starts_on_a_full_disk_becomes_the_writer_at_its_next_save(tmp_path):
    def fill_up(path, _data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    def run():
        ended = {"run": "other", "host": socket.gethostname(), "pid": os.getpid(), "since": 0}
        (tmp_path / ".saves.writer-0").write_text(json.dumps(ended))
        checkpoints = Checkpointer({}, directory=tmp_path / "saves", every_steps=2)
        with mock.patch.object(Path, "write_bytes", fill_up):
            checkpoints.step()
        checkpoints.step()
        return [path.read_text() for path in tmp_path.glob(".saves.*")]

    ((writer,),) = values_of(1, tmp_path, run)
    assert json.loads(writer)["since"] > 0
    assert not list(tmp_path.glob(".saves.*"))


@pytest.mark.parametrize("is_alive", [True, False])
def test_a_writer_on_another_node_counts_only_while_it_touches_its_file(tmp_path, is_alive):
    def occupy():
        occupancy.TOUCH_EVERY_S = 0.2
        (path := tmp_path / ".saves.writer-0").write_text(
            json.dumps({"run": "other", "host": "far", "pid": 1, "since": 0})
        )
        if is_alive:
            occupancy._own[tmp_path / "theirs"] = path
            threading.Thread(target=occupancy._keep_touching, daemon=True).start()
            occupancy.backoff.tries = lambda _, tries=occupancy.backoff.tries: tries(60)
        occupancy.occupy(tmp_path / "saves")

    (ending,) = run_ranks(1, tmp_path, occupy)
    assert ("from process 1 on far" in str(ending.error)) == is_alive


def test_a_named_checkpoint_replaces_the_last_and_is_neither_pruned_nor_resumed_from(tmp_path):
    def run(best_at, dies_at=None):
        checkpoints = Checkpointer({"model": (model := counter())}, every_steps=2, keep=1, background=False)
        first = checkpoints.restore()
        for step in checkpoints.steps(10):
            model.bias.data += 1
            checkpoints.step()
            if step + 1 in best_at:
                checkpoints.save(name="best")
            if step + 1 == dies_at:
                raise OSError
        return first

    run_ranks(2, tmp_path, lambda: run(best_at=[1, 5], dies_at=5))
    assert values_of(2, tmp_path, lambda: run(best_at=[])) == [4, 4]
    assert (
        load_checkpoint(tmp_path / "checkpoints/best", {"model": (model := counter())}),
        model.bias.item(),
    ) == (5, 5)
    assert (saved_steps(tmp_path / "checkpoints"), saved_steps(tmp_path / "checkpoints/best")) == ([10], [5])
    (ending,) = run_ranks(1, tmp_path, lambda: [(each := Checkpointer({})).restore(), each.save("../up")])
    assert "cannot name a checkpoint" in str(ending.error)


@pytest.mark.parametrize("wrap", [training.ddp, pytest.param(training.fsdp, marks=training.FSDP_ON_CPUS)])
def test_only_the_model_loads_in_any_world_and_nothing_else_changes(tmp_path, wrap):
    (trained, _) = values_of(2, tmp_path, lambda: training.train(wrap=wrap))
    before, net = contents(tmp_path), make_net()
    if wrap is training.fsdp:
        del net.never_used
    state = torch.get_rng_state()
    assert load_checkpoint(tmp_path, {"model": net}) == training.STEPS
    assert digest(*net.state_dict().values()) == trained
    assert (contents(tmp_path), torch.get_rng_state().equal(state)) == (before, True)
    with pytest.raises(
        CheckpointError, match=r"no 'net' of this kind, only \['model', 'optimizer', 'scheduler'\]"
    ):
        load_checkpoint(tmp_path, {"net": net})


@pytest.mark.parametrize(("before", "after"), [("SGD", "Adam"), ("Adam", "SGD")])
def test_another_kind_of_optimizer_is_refused_by_name(tmp_path, before, after):
    def run(kind, **options):
        optimizer = getattr(torch.optim, kind)(counter().parameters(), lr=0.1)
        list(Checkpointer({"optimizer": optimizer}, directory=kind, **options).steps(1))

    values_of(1, tmp_path, lambda: run(before))
    (ending,) = run_ranks(1, tmp_path, lambda: run(after, start_from=before))
    assert f"is {after} here, but {before} in the checkpoint. load_checkpoint can" in str(ending.error)
