"""Checkpointers of one run stop and save together, and keep out of each other's way."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from dist_runtime import Checkpointer, init
from dist_runtime.rank.checkpoint import trainings
from support import slow
from support.attempts import assert_exact, attempt, crash_at, warnings_of
from support.training import counter, saved_steps, seed


@pytest.mark.parametrize(
    ("folders", "order"), [("own", "GC"), ("default", "CCCG"), slow("default, with the same names", "GCCC")]
)
def test_those_that_take_turns_come_back_from_one_moment(tmp_path, folders, order):
    def loop(at):
        models = {"G": counter(), "C": counter()}
        savers = {
            key: Checkpointer(
                {"model" if "same" in folders else key: model},
                every_steps=5 if key == "G" else None,
                keep=1,
                directory=key if folders == "own" else None,
            )
            for key, model in models.items()
        }
        first = {key: saver.restore() for key, saver in savers.items()}["G"]
        for step in range(first, 20):
            for turn, key in enumerate(order):
                models[key].bias.data += 1
                at((step, turn))
                savers[key].step()
        return [model.bias.item() for model in models.values()]

    stops = [(0, 0), (7, 1), crash_at((13, 1))]
    assert assert_exact(2, tmp_path, loop, stops) == [[20, 20 * order.count("C")]] * 2


def test_a_stop_saves_one_that_never_steps_but_not_the_best_model(tmp_path):
    def loop(at):
        model, average = counter(), counter()
        best = Checkpointer({"model": model}, directory="best", keep=1)
        best.restore()
        latest, extra = Checkpointer({"model": model}), Checkpointer({"average": average})
        extra.restore()
        for step in latest.steps(30):
            model.bias.data += 1
            average.bias.data += model.bias
            if step == 2:
                best.save()
            at(step)
        final = average.bias.item()
        best.restore()
        return final, model.bias.item()

    assert assert_exact(2, tmp_path, loop, [6]) == [(465, 3)] * 2


@pytest.mark.parametrize("kept", ["the model without its wrapper", "a copy"])
def test_the_best_model_is_saved_in_the_middle_of_a_step_and_stays(tmp_path, kept):
    def loop(at):
        init()
        model = DistributedDataParallel(net := counter())
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        chosen = counter() if kept == "a copy" else net
        best = Checkpointer({"model": chosen}, directory="best", keep=1)
        best.restore()
        for step in Checkpointer({"model": model, "optimizer": optimizer}, every_steps=2).steps(12):
            model(torch.zeros(1)).backward()
            chosen.bias.data.copy_(net.bias)
            if step == 2:
                best.save()  # with a gradient pending
            optimizer.step()
            optimizer.zero_grad()
            at(step)
        final = net.bias.item()
        best.restore()
        return final, chosen.bias.item()

    assert assert_exact(1, tmp_path, loop, [crash_at(3), crash_at(8)]) == [(-12, -2)]


def test_phases_count_on_and_keep_their_random_numbers(tmp_path):
    def loop(at):
        init()
        seed(0)
        model = counter()
        for phase, steps in (("pretrain", 10), ("finetune", 5)):
            split = torch.rand(1)
            checkpoints = Checkpointer({"model": model}, directory=phase, every_steps=4)
            for step in range(checkpoints.restore(), steps):
                model.bias.data += split * torch.rand(1)
                at((phase, step))
                checkpoints.step()
        return model.bias.item(), trainings.current().total

    assert assert_exact(1, tmp_path, loop, [("pretrain", 6), ("finetune", 2)])[0][1] == 15


def test_a_phase_that_a_later_attempt_skips_still_counts_and_keeps_its_checkpoints(tmp_path):
    def loop(at):
        if not saved_steps(tmp_path / "checkpoints"):
            list(Checkpointer({"teacher": counter()}).steps(100))
        for step in Checkpointer({"student": counter()}, every_steps=1, keep=1).steps(5):
            at(step)
        return trainings.current().total

    attempt(1, tmp_path, loop, 2)
    assert attempt(1, tmp_path, loop)[0].value == 105
    assert (saved_steps(tmp_path / "checkpoints"), saved_steps(tmp_path / "checkpoints/of-student")) == (
        [100],
        [5],
    )


def test_a_second_one_still_reads_a_part_of_the_first_ones(tmp_path):
    def loop(_at):
        model, again = counter(), counter()
        for _ in Checkpointer({"model": model, "stats": {}}).steps(3):
            model.bias.data += 1
        return Checkpointer({"model": again}).restore(), again.bias.item(), trainings.current().total

    (ending,) = attempt(1, tmp_path, loop)
    assert (ending.value, ending.log) == ((3, 3, 3), [])


def test_folds_are_warned_before_anything_is_saved(tmp_path):
    def loop(_at):
        for _ in range(3):
            checkpoints = Checkpointer({"model": counter()})
            for _ in range(checkpoints.restore(), 3):
                checkpoints.step()

    assert warnings_of(1, tmp_path, loop).count("give it a folder of its own") == 1


def test_reading_another_runs_model_changes_neither_the_steps_nor_the_random_numbers(tmp_path):
    attempt(1, tmp_path / "teacher", lambda _: list(Checkpointer({"model": counter()}).steps(50)))

    def loop(at):
        seed(1)
        checkpoints = Checkpointer({"model": (model := counter())})
        steps = checkpoints.steps(6)
        teacher = Checkpointer({"model": counter()}, directory=tmp_path / "teacher/checkpoints")
        teacher.restore()
        for step in steps:
            model.bias.data += torch.rand(1)
            at(step)
        return model.bias.item(), trainings.current().total

    assert assert_exact(1, tmp_path, loop, [2])[0][1] == 6
    assert [path.name for path in (tmp_path / "teacher/checkpoints").iterdir()] == ["step-000000050"]
