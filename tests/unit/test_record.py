import json
import subprocess
import traceback

import pytest

from dist_runtime.record import exceptions
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.status import Failure
from dist_runtime.system import files


class NeedsTwo(ValueError):
    def __init__(self, step, loss):
        super().__init__(f"loss {loss} at step {step}")


def over_the_wire(error):
    return exceptions.rebuild(
        files.decode(files.encode(exceptions.describe(error)), exceptions.RemoteException)
    )


@pytest.mark.parametrize(
    "error",
    [
        KeyError("lr"),
        NeedsTwo(3, 0.5),
        FileNotFoundError(2, "No such file or directory", "data.bin"),
        subprocess.CalledProcessError(3, ["ls"]),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_class_and_message(error):
    rebuilt = over_the_wire(error)
    assert isinstance(rebuilt, type(error))
    assert str(rebuilt) == str(error)


def test_an_unknown_class_keeps_its_name_traceback_and_cause():
    class Local(Exception):
        pass

    def train():
        raise Local("diverged") from OSError("disk")

    with pytest.raises(Local) as raised:
        train()
    text = "".join(traceback.format_exception(over_the_wire(raised.value)))
    for expected in ("OSError: disk", "direct cause", "in train", "Local: diverged"):
        assert expected in text


def test_a_path_that_is_not_utf8_survives(tmp_path):
    failure = Failure(host="caf\udce9", what="é", kind="kill")
    files.write(tmp_path / "a.json", failure)
    assert files.read(tmp_path / "a.json", Failure) == failure
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_a_truncated_file_is_named(tmp_path):
    (tmp_path / "a.json").write_text('{"host": ')
    with pytest.raises(files.DamagedRecord, match=r"a\.json is damaged"):
        files.read(tmp_path / "a.json", Failure)


def test_a_newer_format_is_refused(tmp_path):
    record = SweepRecord(tmp_path)
    files.write_bytes(record.sweep_file, json.dumps({"format": 99}).encode())
    with pytest.raises(files.DamagedRecord, match="has format 99"):
        record.read_sweep()
