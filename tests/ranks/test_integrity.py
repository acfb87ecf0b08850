"""Only a file that is missing, short or wrong counts as damage, and what may be needed is never pruned."""

import errno
import json
import os
import sys

import pytest
import torch

from dist_runtime import Checkpointer, init
from dist_runtime.rank.checkpoint import integrity, reader
from support.ranks import run_ranks, values_of
from support.training import counter, saved_steps


def train(until, **options):
    model = counter()
    model.weight.data = torch.full((1, 1000), 7.0)
    checkpoints = Checkpointer({"model": model}, every_steps=1, **options)
    first = checkpoints.restore()
    for _ in checkpoints.steps(until):
        model.bias.data += 1 + init().rank * bool(options)
    return first


def edit_manifests(folder, edit):
    for path in folder.glob("checkpoints/*/manifest.json"):
        path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def without_checksums(manifest):
    return {key: manifest[key] for key in ("format", "step", "world_size", "alike", "sizes")}


def test_one_wrong_byte_in_a_tensor_is_found(tmp_path):
    values_of(2, tmp_path, lambda: train(2))
    path = max(tmp_path.glob("checkpoints/step-*2/*.distcp"), key=os.path.getsize)
    seven = torch.tensor([7.0]).numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(seven, b"\1" + seven[1:], 1))
    endings = run_ranks(2, tmp_path, lambda: train(2))
    assert [ending.value for ending in endings] == [1, 1]
    assert f"{path.name} fails its checksum" in endings[0].log[0]


@pytest.mark.parametrize(
    ("name", "garble"),
    [
        ("rank-0.pkl", lambda data: bytes(len(data))),
        ("shared.pkl", lambda data: data[:9] + b"\1" + data[10:]),
    ],
    ids=["zeros", "a frame's length"],
)
def test_those_without_checksums_load_and_their_damage_is_found(tmp_path, name, garble):
    values_of(1, tmp_path, lambda: train(2))
    edit_manifests(tmp_path, without_checksums)
    assert values_of(1, tmp_path, lambda: train(2)) == [2]
    path = tmp_path / "checkpoints/step-000000002" / name
    path.write_bytes(garble(path.read_bytes()))
    assert values_of(1, tmp_path, lambda: train(1)) == [1]


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("name", ["manifest.json", ".distcp", "rank-0.pkl"])
def test_a_passing_error_is_read_again_and_a_lasting_one_is_raised(tmp_path, number, name):
    def resume(fails):
        opened = []

        def hook(event, arguments):
            if event == "open" and str(arguments[0]).endswith(name):
                opened.append(1)
                if fails(len(opened)):
                    raise OSError(number, os.strerror(number))

        integrity._PAUSES_S = (0, 0, 0)
        sys.addaudithook(hook)
        return train(2)

    values_of(1, tmp_path, lambda: train(2))
    assert values_of(1, tmp_path, lambda: resume(lambda count: count in (1, 4))) == [2]
    assert os.strerror(number) in str(run_ranks(1, tmp_path, lambda: resume(bool))[0].error)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-000000001", "step-000000002"]


@pytest.mark.parametrize("edit", [dict, without_checksums])
def test_an_error_in_our_own_code_renames_nothing(tmp_path, edit):
    def resume():
        reader.FileSystemReader.read_data = lambda *_: {}["a bug"]
        train(2)

    values_of(1, tmp_path, lambda: train(2))
    edit_manifests(tmp_path, edit)
    assert "KeyError: 'a bug'" in str(run_ranks(1, tmp_path, resume)[0].error)
    assert saved_steps(tmp_path / "checkpoints") == [1, 2]


@pytest.mark.parametrize("options", [{"per_rank": ["model"]}, {"keep": 2}], ids=["declared", "found"])
def test_checkpoints_with_weights_that_were_left_behind_stay(tmp_path, options):
    values_of(2, tmp_path, lambda: train(2, **options))
    (ending,) = run_ranks(1, tmp_path, lambda: train(5, **options))
    assert "'model', the random state" in ending.log[0]
    values_of(1, tmp_path, lambda: train(8, **options))
    assert saved_steps(tmp_path / "checkpoints") == [1, 2, 7, 8]


@pytest.mark.parametrize("options", [{"background": True}, {"background": False}, {"per_rank": ["model"]}])
@pytest.mark.parametrize("is_tied", [False, True], ids=["copied", "pickled"])
def test_nan_weights_never_displace_the_last_finite_ones(tmp_path, options, is_tied):
    def run():
        model = counter()
        model.alias = model.bias if is_tied else None
        model.register_buffer("mask", torch.tensor(-torch.inf))
        for step in Checkpointer({"model": model}, every_steps=1, keep=1, **options).steps(6):
            if step == 2 and init().rank == 1:
                model.bias.data += torch.nan

    endings = run_ranks(2, tmp_path, run)
    assert saved_steps(tmp_path / "checkpoints") == [2, 6]
    assert ["NaN or infinite" in line for line in endings[0].log] == [True]
