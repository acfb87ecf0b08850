"""A resumed run is the unbroken run, bit for bit."""

import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from dist_runtime import Checkpointer, Interrupted, init
from dist_runtime.compat.torch_versions import dtensor
from support import slow, training
from support.ranks import run_ranks, values_of
from support.training import BATCHES, FSDP_ON_CPUS, STEPS, digest, fsdp, make_net


def attempt(stop_at=None, **options):
    """One attempt, in which the last rank is sent SIGTERM at a step. Returns its weights and samples."""

    def run():
        seen = []

        def on_step(step, indices):
            seen.append((step, indices))
            if step == stop_at and init().rank == init().world_size - 1:
                os.kill(os.getpid(), signal.SIGTERM)

        try:
            return training.train(on_step, **options), seen
        except Interrupted:
            return None, seen

    return run


def assert_resumes_exactly(ranks, folder, stops, **options):
    unbroken = values_of(ranks, folder, attempt(directory="unbroken", **options))
    attempts = [values_of(ranks, folder, attempt(stop, **options)) for stop in (*stops, None)]
    assert all(weights is None for stopped in attempts[:-1] for weights, _ in stopped)
    for rank, (weights, seen) in enumerate(unbroken):
        assert len(seen) == STEPS
        assert [step for each in attempts for step in each[rank][1]] == seen
        assert attempts[-1][rank][0] == weights


@pytest.mark.parametrize(
    "options",
    [
        {},
        slow({"loading": {"shuffle": True}}),
        {"loading": {"shuffle": True, "generator": torch.Generator().manual_seed(1)}},
        {"loading": {"num_workers": 2}},
        {"loading": {"num_workers": 2, "persistent_workers": True}, "noise": 0},
        slow({"kind": StatefulDataLoader}),
        {"kind": StatefulDataLoader, "loading": {"shuffle": True}},
        {"kind": StatefulDataLoader, "loading": {"num_workers": 2}, "noise": 0},
        slow(
            {
                "kind": StatefulDataLoader,
                "loading": {"num_workers": 2, "persistent_workers": True},
                "noise": 0,
            }
        ),
    ],
    ids=lambda options: "-".join(["stateful" if "kind" in options else "plain", *options.get("loading", ())]),
)
def test_loaders_resume_mid_epoch_and_on_an_epochs_last_batch(tmp_path, options):
    assert_resumes_exactly(1, tmp_path, [1, 2, BATCHES, BATCHES + 2, 2 * BATCHES + 1], **options)


@pytest.mark.parametrize(
    ("ranks", "wrap"),
    [
        (3, training.ddp),
        pytest.param(2, fsdp, marks=FSDP_ON_CPUS),
        slow(2, lambda net: torch.compile(training.ddp(net), backend="eager")),
    ],
    ids=["DDP", "FSDP2", "compiled"],
)
def test_wrapped_models(tmp_path, ranks, wrap):
    assert_resumes_exactly(ranks, tmp_path, [5], wrap=wrap, every_steps=2)


def test_a_notice_on_the_very_last_batch_lets_the_run_complete(tmp_path):
    ((weights, seen),) = values_of(1, tmp_path, attempt(STEPS))
    assert weights is not None
    assert len(seen) == STEPS


def step_loop(until, **options):
    """Saves at the end. Returns the step that it began at, and all that it holds."""
    rt = init()
    training.seed(rt.rank)
    stage = nn.Linear(2 + rt.rank, 1)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    loader = StatefulDataLoader(range(rt.rank, 100), shuffle=True)
    state = {"stage": stage, "optimizer": optimizer, "scaler": scaler, "loader": loader}
    checkpoints = Checkpointer(state, per_rank=["stage"], **options)
    first = checkpoints.restore()
    for _, batch in zip(range(first, until), loader, strict=False):
        optimizer.zero_grad()
        scaler.scale(stage(torch.rand(2 + rt.rank)) * batch * training.draw()).backward()
        scaler.step(optimizer)
        scaler.update()
        checkpoints.step()
    checkpoints.save()
    return first, (digest(*stage.parameters()), scaler.get_scale())


def test_a_step_loop_with_state_that_differs_by_rank(tmp_path):
    unbroken = values_of(2, tmp_path, lambda: step_loop(7, directory="unbroken"))
    values_of(2, tmp_path, lambda: step_loop(3))
    assert values_of(2, tmp_path, lambda: step_loop(7)) == [(3, state) for _, state in unbroken]
    assert unbroken[0] != unbroken[1]


def test_directory_continues_another_runs_checkpoints(tmp_path):
    values_of(1, tmp_path, lambda: step_loop(3))
    (tmp_path / "other").mkdir()
    ((first, _),) = values_of(1, tmp_path / "other", lambda: step_loop(5, directory="../checkpoints"))
    assert first == 3
    assert not list((tmp_path / "other").iterdir())


class Notes:
    def __init__(self, text):
        self.text = text

    def state_dict(self):
        return {"text": self.text}

    def load_state_dict(self, state):
        self.text = state["text"]


@pytest.mark.parametrize("wrap", [pytest.param(fsdp, marks=FSDP_ON_CPUS), training.ddp], ids=["FSDP2", "DDP"])
def test_saved_on_4_ranks_resumes_on_2(tmp_path, wrap):
    def run(steps):
        rt = init()
        model = wrap(make_net())
        optimizer = torch.optim.AdamW(model.parameters())
        alike, own = Notes(f"of {rt.world_size}"), Notes(f"{rt.rank} of {rt.world_size}")
        checkpoints = Checkpointer({"model": model, "optimizer": optimizer, "alike": alike, "own": own})
        first = checkpoints.restore()
        for _ in range(steps):
            model(torch.randn(4, 6)).sum().backward()
            optimizer.step()
            checkpoints.step()
        checkpoints.save()
        states = [optimizer.state[each] for each in model.parameters() if each in optimizer.state]
        moments = [tensor for state in states for _, tensor in sorted(state.items())]
        return first, len(moments), digest(*model.parameters(), *moments), alike.text, own.text

    _, moments, weights, *_ = values_of(4, tmp_path, lambda: run(3))[0]
    resumed = run_ranks(2, tmp_path, lambda: run(0))
    assert moments == 18
    assert [end.value for end in resumed] == [
        (3, moments, weights, "of 4", f"{rank} of 2") for rank in (0, 1)
    ]
    assert (
        "saved by 4 ranks, and there are 2 now. Not restored: 'own', the random state" in resumed[0].log[-1]
    )
    assert values_of(2, tmp_path, lambda: run(1))[0][0] == 3


@pytest.mark.parametrize(
    "wrap",
    [lambda net: torch.compile(training.ddp(net), backend="eager"), pytest.param(fsdp, marks=FSDP_ON_CPUS)],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_plain_weights_come_out_for_inference(tmp_path, wrap):
    weights = values_of(2, tmp_path, lambda: training.train(wrap=wrap, every_steps=STEPS))[0]
    net = make_net()
    if wrap is fsdp:
        del net.never_used
    dcp.load({"model": net.state_dict()}, checkpoint_id=max(tmp_path.glob("checkpoints/step-*")))
    assert digest(*net.state_dict().values()) == weights


def test_a_second_epoch_loop(tmp_path):
    def run(stop_at):
        training.seed(0)
        checkpoints, seen = Checkpointer({}), []
        step = checkpoints.restore()
        try:
            for size in (3, 5):
                for epoch, batches in checkpoints.epochs(DataLoader(range(size), shuffle=True), 2):
                    for batch in batches:
                        step += 1
                        seen.append((size, epoch, batch.item(), training.draw()))
                        if step == stop_at:
                            os.kill(os.getpid(), signal.SIGTERM)
                        checkpoints.step()
        except Interrupted:
            pass
        return seen

    (tmp_path / "unbroken").mkdir()
    (unbroken,) = values_of(1, tmp_path / "unbroken", lambda: run(None))
    attempts = [values_of(1, tmp_path, lambda stop=stop: run(stop))[0] for stop in (2, 7, 12, None)]
    assert [len(seen) for seen in attempts] == [2, 5, 5, 4]
    assert [row for seen in attempts for row in seen] == unbroken


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (lambda: {"loader": DataLoader([1])}, {}, "Pass it to Checkpointer.epochs() instead"),
        (lambda: {"best": 0.5}, {}, "'best', a float, has no state_dict()"),
        (lambda: {"notes": Notes(lambda: 0)}, {}, "The state of 'notes' cannot be saved"),
        (make_net, {}, "Pass a dict"),
        (dict, {"per_rank": ["stage"]}, "per_rank names ['stage']"),
        (dict, {"every_steps": 0}, "every_steps must be a whole number"),
        (dict, {"keep": 0}, "keep must be a whole number"),
    ],
)
def test_what_cannot_be_saved_is_refused_at_once(tmp_path, state, options, message):
    (ending,) = run_ranks(1, tmp_path, lambda: Checkpointer(state(), **options))
    assert message in str(ending.error)


def test_another_model_is_not_loaded_and_nothing_is_overwritten(tmp_path):
    values_of(1, tmp_path, lambda: Checkpointer({"model": nn.Linear(2, 2)}).save())
    before = sorted(tmp_path.rglob("*"))
    for action, message in [
        (lambda: Checkpointer({"model": nn.Linear(2, 3)}).restore(), "bias is (3,) here, but (2,)"),
        (lambda: Checkpointer({"net": nn.Linear(2, 2)}).restore(), "it has no 'net'"),
        (lambda: Checkpointer({"model": nn.Linear(2, 2)}).step(), "Call restore() first"),
    ]:
        assert message in str(run_ranks(1, tmp_path, action)[0].error)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("leaves_by", ["stop", "exception"])
def test_a_save_in_a_finally_does_not_skip_the_rest_of_the_loop(tmp_path, leaves_by):
    def run(leave_at):
        checkpoints, seen = Checkpointer({}), []
        try:
            for epoch, batches in checkpoints.epochs(DataLoader(range(3)), 2):
                for batch in batches:
                    if (len(seen), leaves_by) == (leave_at, "exception"):
                        raise ValueError
                    seen.append((epoch, batch.item()))
                    if (len(seen), leaves_by) == (leave_at, "stop"):
                        os.kill(os.getpid(), signal.SIGTERM)
                    checkpoints.step()
        except (Interrupted, ValueError):
            checkpoints.save()
        return seen

    attempts = [values_of(1, tmp_path, lambda at=at: run(at))[0] for at in (2, None)]
    assert attempts == [[(0, 0), (0, 1)], [(0, 2), (1, 0), (1, 1), (1, 2)]]


def test_reading_another_runs_checkpoints_leaves_its_save_alone(tmp_path):
    draft = tmp_path / "theirs/.draft-1"
    draft.mkdir(parents=True)
    assert values_of(1, tmp_path, lambda: Checkpointer({}, directory="theirs").restore()) == [0]
    assert draft.exists()


@pytest.mark.parametrize("background", [True, False])
def test_sharded_tensors_and_their_optimizer_resume_on_fewer_ranks(tmp_path, background):
    def run():
        mesh = dtensor.DeviceMesh("cpu", list(range(init().world_size)))
        weights = nn.Parameter(dtensor.distribute_tensor(torch.arange(7.0), mesh, [dtensor.Shard(0)]))
        model = nn.ParameterList([weights])
        optimizer = torch.optim.AdamW(model.parameters())
        checkpoints = Checkpointer(
            {"model": model, "optimizer": optimizer}, every_steps=1, background=background
        )
        if not checkpoints.restore():
            weights.grad = weights.detach().clone()
            optimizer.step()
            checkpoints.step()
        return digest(weights, optimizer.state[weights]["exp_avg"])

    assert values_of(3, tmp_path, run)[:2] == values_of(2, tmp_path, run)
