"""What ordinary loops keep, beside their modules and optimizers, comes back as it was."""

import collections
import contextlib
import copy
import dataclasses
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from dist_runtime import Checkpointer, init, should_stop
from support import slow
from support.attempts import assert_exact, attempt, crash_at, interrupted
from support.ranks import run_ranks, values_of
from support.training import FSDP_ON_CPUS, counter, digest, fsdp, make_net, saved_steps, seed


def test_steps_yields_what_is_left_completes_in_place_and_ends_with_a_save(tmp_path):
    def loop(at):
        checkpoints, seen = Checkpointer({"model": counter()}), []
        for step in checkpoints.steps(6):
            seen.append(step)
            at(step)
            if step != 4:
                checkpoints.step()
        return seen

    assert interrupted(2, tmp_path / "stopped", loop, [1]) == [[2, 3, 4, 5]] * 2
    assert [ending.value for ending in attempt(2, tmp_path / "last", loop, 5)] == [list(range(6))] * 2
    assert saved_steps(tmp_path / "stopped/checkpoints") == [2, 6]
    assert [ending.value for ending in attempt(2, tmp_path / "stopped", loop)] == [[], []]


def test_a_resumed_epoch_has_its_whole_length_and_tells_its_start(tmp_path):
    def loop(at):
        stats = {"means": [], "seen": []}
        checkpoints = Checkpointer({"stats": stats})
        for epoch, batches in checkpoints.epochs(DataLoader(range(4)), 2):
            stats["total"] = 0
            for number, batch in enumerate(batches, batches.start):
                stats["total"] += batch.item()
                stats["seen"].append(number)
                at((epoch, number))
                checkpoints.step()
            stats["means"].append(stats["total"] / len(batches))
        return stats

    (stats,) = assert_exact(1, tmp_path, loop, [(0, 1), (0, 3), (1, 2)])
    assert (stats["means"], stats["seen"]) == ([1.5, 1.5], [0, 1, 2, 3] * 2)
    assert saved_steps(tmp_path / "unbroken/checkpoints") == [8]


@pytest.mark.parametrize("wrap", [DistributedDataParallel, pytest.param(fsdp, marks=FSDP_ON_CPUS)])
@pytest.mark.parametrize("syncs_each", [True, False])
def test_gradients_of_an_accumulation(tmp_path, wrap, syncs_each):
    def loop(at):
        rt, net = init(), make_net()
        if wrap is not fsdp:
            del net.never_used
        model = wrap(net)
        seed(rt.rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpoints = Checkpointer({"model": net, "optimizer": optimizer})
        for step in checkpoints.steps(8):
            syncs = syncs_each or step % 3 == 2
            if wrap is fsdp:
                model.set_requires_gradient_sync(syncs)
            with contextlib.nullcontext() if syncs or wrap is fsdp else model.no_sync():
                model(torch.randn(4, 6)).square().sum().backward()
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            at(step)
            checkpoints.step()
        return digest(*net.state_dict().values())

    assert_exact(3 if wrap is not fsdp else 2, tmp_path, loop, [0, 1, 3, 6])


def test_gradients_that_an_optimizer_has_used_are_not_saved(tmp_path):
    def loop():
        model = nn.Linear(500, 500)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        checkpoints = Checkpointer({"model": model})
        for _ in checkpoints.steps(2):
            optimizer.zero_grad()
            model(torch.ones(500)).sum().backward()
            optimizer.step()

    values_of(1, tmp_path, loop)
    assert next(tmp_path.glob("checkpoints/*/rank-0.pkl")).stat().st_size < 100_000


def test_a_gradient_of_zeros_still_lets_momentum_act(tmp_path):
    def loop(at):
        model = counter()
        optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        checkpoints = Checkpointer({"model": model, "optimizer": optimizer})
        for step in checkpoints.steps(6):
            optimizer.zero_grad(set_to_none=False)
            (model.bias if step < 3 else model.weight).sum().backward()
            optimizer.step()
            at(step)
        return model.bias.item()

    assert_exact(1, tmp_path, loop, [2, 4])


@pytest.mark.parametrize("per_rank", [(), ("optimizer",)])
def test_a_parameter_that_only_the_optimizer_holds(tmp_path, per_rank):
    def loop(at):
        model, scale = counter(), nn.Parameter(torch.zeros(()))
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=1 + init().rank * len(per_rank))
        for step in Checkpointer({"model": model, "optimizer": optimizer}, per_rank=per_rank).steps(20):
            optimizer.zero_grad()
            scale.backward()
            optimizer.step()
            at(step)
        return scale.item()

    assert assert_exact(2, tmp_path, loop, [15]) == [-20, -40 if per_rank else -20]


@pytest.mark.parametrize("background", [True, False])
def test_modules_and_optimizers_that_differ_by_rank_are_never_mixed(tmp_path, background):
    def loop(at):
        rt = init()
        seed(0)
        average = nn.ParameterList(torch.zeros(4) for _ in range(4)).requires_grad_(False)
        rows = nn.ParameterList([torch.zeros(300, 128)]).requires_grad_(False)
        stage, same = nn.Linear(2 + rt.rank, 1), counter()
        optimizer = torch.optim.Adam(stage.parameters())
        state = {"average": average, "rows": rows, "stage": stage, "optimizer": optimizer, "same": same}
        for step in Checkpointer(state, every_steps=4, background=background).steps(10):
            for tensor in average if rt.is_main else []:
                tensor += 1
            rows[0][rt.rank] += 1  # the same numbers in another order
            stage(torch.ones(2 + rt.rank)).backward()
            optimizer.step()
            optimizer.zero_grad()
            at(step)
        return [tensor[0].item() for tensor in average], digest(*rows, *stage.parameters())

    values = assert_exact(2, tmp_path, loop, [2, crash_at(6)])
    assert [average for average, _ in values] == [[10] * 4, [0] * 4]
    rank_file = pickle.loads(max(tmp_path.glob("broken/checkpoints/*/rank-1.pkl")).read_bytes())
    assert b"same" not in rank_file["differing"]


def test_zero_redundancy_optimizer(tmp_path):
    def loop(at):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        rt, net = init(), make_net()
        del net.never_used
        model = DistributedDataParallel(net)
        seed(rt.rank)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for step in Checkpointer({"model": model, "optimizer": optimizer, "scheduler": scheduler}).steps(7):
            optimizer.zero_grad()
            model(torch.randn(4, 6)).square().sum().backward()
            optimizer.step()
            scheduler.step()
            at(step)
        return digest(*net.parameters())

    assert_exact(2, tmp_path, loop, [1, 4])


class Shifting(nn.Module):
    """Every kind of state that is not at first as it will be."""

    def __init__(self):
        from torch.ao.quantization import PerChannelMinMaxObserver

        super().__init__()
        self.lazy, self.never_called = nn.LazyLinear(3), nn.LazyLinear(2)
        self.observer, self.table = PerChannelMinMaxObserver(), nn.Embedding(9, 3, sparse=True)
        self.head = nn.Linear(3, 1).requires_grad_(False)
        self.register_buffer("history", torch.empty(0))
        self.register_buffer("first", None)
        self.register_buffer("visits", torch.zeros(9).to_sparse())

    def forward(self, rows):
        hidden = self.observer(self.lazy(torch.randn(2, 5))) + self.table(rows)
        self.history = torch.cat([self.history, hidden.detach().sum().view(1)])
        self.first = hidden.detach() if self.first is None else self.first
        self.visits += torch.eye(9)[rows[0]].to_sparse()
        return self.head(hidden).square().mean()


@pytest.mark.parametrize("per_rank", [(), ("model",)])
def test_state_that_changes_shape(tmp_path, per_rank):
    def loop(at):
        init()
        seed(0)
        model = Shifting()
        optimizer = torch.optim.SGD([*model.lazy.parameters(), model.table.weight], lr=0.01, momentum=0.9)
        checkpoints = Checkpointer({"optimizer": optimizer, "model": model}, per_rank=per_rank)
        for epoch, batches in checkpoints.epochs(DataLoader(range(8), batch_size=2), 3):
            if epoch == 1:
                optimizer.add_param_group({"params": model.head.requires_grad_().parameters(), "lr": 0.02})
            for rows in batches:
                optimizer.zero_grad()
                model(rows).backward()
                optimizer.step()
                at((epoch, rows[0].item()))
                checkpoints.step()
        del model.never_called
        return digest(*(tensor.to_dense() for tensor in model.state_dict().values()))

    assert_exact(2, tmp_path, loop, [(0, 2), (1, 2), (2, 0)])


def test_a_buffer_whose_length_differs_by_rank(tmp_path):
    def loop(at):
        rank, model = init().rank, counter()
        model.register_buffer("bank", torch.zeros(0))
        for step in Checkpointer({"model": model}).steps(4):
            model.bank = torch.cat([model.bank, torch.full([1 + rank], step)])
            at(step)
        return model.bank.tolist()

    assert assert_exact(2, tmp_path, loop, [1]) == [[0, 1, 2, 3], [0, 0, 1, 1, 2, 2, 3, 3]]


@dataclasses.dataclass
class Progress:
    total: int = 0


@pytest.mark.parametrize("kind", [Progress, types.SimpleNamespace])
def test_a_record_in_a_dict_is_restored_in_place_unless_replaced(tmp_path, kind):
    def loop(at):
        record, baseline = kind(total=0), kind(total=-1)
        stats = {"record": record, "best": baseline}
        for step in Checkpointer({"stats": stats}).steps(4):
            record.total += 1
            stats["best"] = kind(total=step)
            at(step)
        return record.total, baseline.total

    assert assert_exact(1, tmp_path, loop, [1]) == [(4, -1)]


def test_what_a_record_holds_is_restored_in_place_too(tmp_path):
    def loop(at):
        inner, count = types.SimpleNamespace(total=0), torch.zeros(())
        fixed = [np.frombuffer(b"12345678"), torch.ones(1).expand(3)]  # these cannot be written
        inner.outer = outer = types.SimpleNamespace(inner=inner, counts=[count], fixed=fixed, seen={})
        for step in Checkpointer({"stats": {"outer": outer}}).steps(4):
            inner.total += 1
            count += 1
            outer.seen.setdefault("steps", set()).add(step)
            at(step)
        return inner.total, count.item(), len(outer.seen["steps"]), outer.inner is inner, inner.outer is outer

    assert assert_exact(1, tmp_path, loop, [1, 2]) == [(4, 4, 4, True, True)]


def test_plain_state_is_restored_in_place(tmp_path):
    def loop(at):
        losses, total, counts = [], torch.zeros(2), collections.Counter()
        stats = {"best": float("inf"), "losses": losses, "by_parity": collections.defaultdict(list)}
        window, seen, array = collections.deque(maxlen=3), set(), np.zeros(2)
        draws = (
            torch.Generator().manual_seed(1),
            np.random.default_rng(2),
            np.random.RandomState(3),
            random.Random(4),
        )
        state = {
            "stats": stats,
            "total": total,
            "counts": counts,
            "window": window,
            "seen": seen,
            "array": array,
        }
        state |= {f"draw{number}": generator for number, generator in enumerate(draws)}
        for step in Checkpointer(state).steps(7):
            loss = (
                torch.rand(1, generator=draws[0]).item()
                + draws[1].random()
                + draws[2].rand()
                + draws[3].random()
            )
            stats["best"] = min(stats["best"], loss)
            stats["by_parity"][step % 2].append(loss)
            for add in (losses.append, window.append, seen.add, total.add_, array.__iadd__):
                add(loss)
            counts[step % 2] += 1
            at(step)
        return stats, losses, total.tolist(), counts, list(window), seen, array.tolist()

    ((stats, losses, *_),) = assert_exact(1, tmp_path, loop, [0, 4])
    assert (len(losses), stats["best"]) == (7, min(losses))


@pytest.mark.slow
def test_torchmetrics_in_a_module(tmp_path):
    def loop(at):
        import torchmetrics

        rt, metrics = (
            init(),
            nn.ModuleDict({"best": torchmetrics.MaxMetric(), "all": torchmetrics.CatMetric()}),
        )
        for step in Checkpointer({"metrics": metrics}).steps(4):
            for metric in metrics.values():
                metric.update(10.0 * rt.rank - step)
            at(step)
        return metrics["best"].compute().item(), metrics["all"].compute().tolist()

    assert assert_exact(2, tmp_path, loop, [1])[0] == (10, [0, -1, -2, -3, 10, 9, 8, 7])


class Branches(nn.Module):
    """Its gradients become ready in another order than its parameters have."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(40, 40) for _ in range(4))
        self.table = nn.Embedding(5, 40, sparse=True)

    def forward(self, points):
        points = points + self.table(torch.tensor(1))
        for number in (2, 0, 3, 1):
            points = self.layers[number](points).tanh()
        return points.square().sum()


@pytest.mark.parametrize("way", ["plain", "bucket views", "wrapped after restoring", slow("compiled")])
def test_ddp_on_4_ranks_sums_as_it_did(tmp_path, way):
    def loop(at):
        rt = init()
        seed(rt.rank)
        torch.manual_seed(0)
        net = Branches()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
        options = {
            "bucket_cap_mb": 1 if way == "compiled" else 0.01,
            "gradient_as_bucket_view": way == "bucket views",
        }
        model = None if way == "wrapped after restoring" else DistributedDataParallel(net, **options)
        if way == "compiled":
            model = torch.compile(model, backend="eager")
        checkpoints = Checkpointer({"model": net if model is None else model, "optimizer": optimizer})
        steps = checkpoints.steps(6)
        model = DistributedDataParallel(net, **options) if model is None else model
        for step in steps:
            optimizer.zero_grad()
            model(torch.tensor(np.random.randn(3, 40), dtype=torch.float32)).backward()
            optimizer.step()
            at(step)
        return digest(*net.parameters())

    assert_exact(4, tmp_path, loop, [0, 3] if way == "plain" else [2])


@pytest.mark.parametrize("calls_step", [True, False])
def test_save_after_should_stop(tmp_path, calls_step):
    def loop(at):
        checkpoints = Checkpointer({"model": (model := counter())})
        for step in range(checkpoints.restore(), 10):
            at(step)
            if should_stop(step):
                checkpoints.save()
                return "stopped"
            model.bias.data += 1
            if calls_step:
                checkpoints.step()
        return model.bias.item()

    assert attempt(1, tmp_path, loop, 4)[0].value == "stopped"
    assert saved_steps(tmp_path / "checkpoints") == [4]
    assert attempt(1, tmp_path, loop)[0].value == 10


def test_a_module_inside_a_dict_is_refused(tmp_path):
    (ending,) = run_ranks(1, tmp_path, lambda: Checkpointer({"nets": {"all": [counter()]}}))
    assert "'nets', a dict, holds a Linear. Give that a name of its own" in str(ending.error)


def test_a_finished_epoch_loop_goes_on_with_more_epochs_and_into_the_next_loop(tmp_path):
    def loop(at, counts):
        seed(0)
        checkpoints = Checkpointer({"model": (model := counter())})
        for number, count in enumerate(counts):
            for epoch, batches in checkpoints.epochs(DataLoader(range(4), shuffle=True), count):
                for batch in batches:
                    model.bias.data += batch * torch.rand(1)
                    at((number, epoch))
                    checkpoints.step()
            torch.rand(1)
        return model.bias.item()

    attempt(1, tmp_path / "broken", lambda at: loop(at, [1]))
    assert_exact(1, tmp_path, lambda at: loop(at, [3, 2]), [crash_at((1, 0))])


def test_tensors_inside_plain_state(tmp_path):
    def loop(at):
        model, total, weight = counter(), torch.zeros(()), torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        stats = {"totals": [total], "weight": weight, "best": model.state_dict(), "losses": 0.0}
        for step in Checkpointer({"model": model.state_dict(), "stats": stats, "sgd": optimizer}).steps(6):
            model.bias.data += 1
            total += 1
            (loss := stats["weight"].square().sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
            stats["losses"] += loss
            if step == 1:
                stats["best"] = copy.deepcopy(model.state_dict())
            at(step)
        return [each.item() for each in (model.bias, total, stats["best"]["bias"], weight, stats["losses"])]

    assert assert_exact(1, tmp_path, loop, [0, 3])[0][:3] == [6, 6, 2]


def test_the_apps_gradient_hooks_do_not_see_ddp_being_resumed(tmp_path):
    def loop(at):
        init()
        model, calls = DistributedDataParallel(net := counter()), []
        net.bias.register_hook(lambda _: calls.append("before"))
        net.bias.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
        for step in Checkpointer({"model": model, "calls": calls}).steps(4):
            model(torch.ones(1)).backward()
            at(step)
        return calls

    assert assert_exact(3, tmp_path, loop, [1])[0] == ["before", "after"] * 4


def test_what_an_epochs_top_does_again_is_undone_and_a_finished_fold_keeps_its_mode(tmp_path):
    def loop(at):
        scores = []
        for fold in range(2):
            model = nn.Sequential(counter(), nn.Dropout())
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
            state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            checkpoints = Checkpointer(state, directory=f"fold-{fold}")
            for epoch, batches in checkpoints.epochs(DataLoader(range(3)), 3):
                scheduler.step()
                optimizer.param_groups[0]["lr"] *= 0.9
                model.train()
                for batch in batches:
                    model[0].bias.data += optimizer.param_groups[0]["lr"]
                    at((fold, epoch, batch.item()))
                    checkpoints.step()
                model.eval()
            scores.append(model(torch.zeros(1)).item())
        return scores

    assert_exact(1, tmp_path, loop, [(0, 1, 1), (1, 0, 2)])


def test_an_optimizers_state_dict_is_refused(tmp_path):
    state = {"optimizer": torch.optim.SGD(counter().parameters(), lr=1).state_dict()}
    (ending,) = run_ranks(1, tmp_path, lambda: Checkpointer(state))
    assert "Pass the object, not its state_dict()" in str(ending.error)
