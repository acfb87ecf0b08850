"""The record's readers and writers, each behind its own NFS client. scripts/test-nfs sets those up."""

import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dist_runtime.protocol import endpoint
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT
from dist_runtime.record.status import RunStatus
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.system import disk
from support.records import make_record

pytestmark = pytest.mark.skipif("NFS_CLIENTS" not in os.environ, reason="run by scripts/test-nfs")


@pytest.fixture
def records():
    """One sweep of two runs, as the login node and a compute node see it."""
    name = uuid.uuid4().hex
    login, node = (SweepRecord(Path(mount, name)) for mount in os.environ["NFS_CLIENTS"].split(":"))
    login.create()
    return make_record(login.sweep_dir, 2, completed=0), node


def status(state, reason=""):
    return RunStatus(FORMAT, state, 0, "7_0", "7_0", [], reason)


def test_these_clients_do_hide_a_new_file(records):
    login, node = records
    assert not (login.path / "new").exists()
    (node.path / "new").touch()
    assert not (login.path / "new").exists()
    assert disk.may_show_stale_files(login.path)


def test_what_was_missing_a_moment_ago_is_found(records):
    login, node = records
    sweep, meeting = SweepState(login, is_local=False), node.run(0).meeting_file("life")
    assert (sweep.look(asking=False)[0].state, login.run(0).read_status()) == ("pending", None)
    assert not node.run(1).is_cancelled(0)
    assert endpoint.look_up(meeting) is None
    node.run(0).write_status(status("completed"))
    time.sleep(0.05)  # NFS 3 tells a changed folder by its time, which moves in ticks
    login.run(1).cancel(0)
    endpoint.Endpoint([], 1).publish(login.run(0).meeting_file("life"))
    assert login.run(0).read_status().state == sweep.look(asking=False)[0].state == "completed"
    assert node.run(1).is_cancelled(0)
    assert endpoint.look_up(meeting).port == 1


def test_only_one_client_gets_each_claim(records):
    with ThreadPoolExecutor(2) as pool:
        for index in range(30):
            runs = [record.run(index) for record in records]
            assert len(set(pool.map(lambda run, job: run.claim(0, job), runs, "ab"))) == 1
            assert sorted(pool.map(lambda run: run.claim_closing("life"), runs)) == [False, True]


def test_a_status_that_is_being_replaced_always_reads_whole(records):
    login, node = (record.run(0) for record in records)
    node.write_status(status("running"))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [node.write_status(status("running", "x" * n)) for n in range(1000)])
        while not writing.done():
            assert login.read_status().state == "running"
        writing.result()
    assert login.read_status().reason == "x" * 999
