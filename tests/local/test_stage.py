"""`stage()` without a cluster."""

import fcntl
import logging
import multiprocessing
import os
import re
import threading
from pathlib import Path

import pytest

from dist_runtime import stage
from dist_runtime.rank import copying, staging
from dist_runtime.system import leases
from support import wait_for
from support.project import NO_TORCH


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv(staging._INHERITED, "test")
    yield tmp_path / "local disk"
    staging._holds.release()
    assert not list(tmp_path.glob("local disk/*"))


def test_a_folder_is_copied_whole_with_its_links_followed(tmp_path, disk):
    source = tmp_path / "é 100%\n"
    (source / "empty").mkdir(parents=True)
    (tmp_path / "blob").write_bytes(b"\0\1" * 5_000_000)
    (source / "linked").symlink_to("../blob")
    (source / "broken").symlink_to("nowhere")
    (source / "tool").touch(0o555)
    source.chmod(0o555)
    local = stage(source, directory=disk)
    assert (local.name, local.is_relative_to(disk)) == (source.name, True)
    assert sorted(os.listdir(local)) == ["broken", "empty", "linked", "tool"]
    assert not (local / "linked").is_symlink()
    assert (local / "linked").read_bytes() == (tmp_path / "blob").read_bytes()
    assert (local / "tool").stat().st_mode & 0o777 == 0o555
    assert stage(f"{source}/", directory=disk) == local != stage(tmp_path / "blob", directory=disk)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda source: source.rmdir(), "There is no .* to stage"),
        (
            lambda source: (source / "up").symlink_to("."),
            "up cannot be staged: it is a link to a folder above",
        ),
        (lambda source: os.mkfifo(source / "pipe"), "pipe cannot be staged: it is neither"),
        (lambda source: (source.parent / "file").touch(), "Nothing can be staged in .*file"),
    ],
)
def test_what_cannot_be_staged(tmp_path, disk, spoil, message):
    (tmp_path / "data").mkdir()
    spoil(tmp_path / "data")
    with pytest.raises(OSError, match=message):
        stage(tmp_path / "data", directory=tmp_path / "file" if (tmp_path / "file").exists() else disk)


def test_a_loaders_worker_gets_only_what_is_staged(tmp_path, disk, monkeypatch):
    (tmp_path / "data").touch()
    local = stage(tmp_path / "data", directory=disk)
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    assert stage(tmp_path / "data", directory=disk) == local
    with pytest.raises(RuntimeError, match="before you make the loader"):
        stage(tmp_path, directory=disk)


def test_the_room_is_counted_once_another_rank_has_removed_what_a_killed_job_left(tmp_path, disk):
    (tmp_path / "data").touch()
    (leftover := leases.folder_for(disk, "killed")).mkdir(parents=True)
    staging_rank = threading.Thread(target=lambda: stage(tmp_path / "data", directory=disk))
    with leases.locked(leftover, fcntl.LOCK_EX):
        staging_rank.start()
        waiting = rf"-> FLOCK +ADVISORY +READ +{os.getpid()} "
        wait_for(lambda: re.search(waiting, Path("/proc/locks").read_text()), "it to wait for the removal")
    staging_rank.join()
    assert (len(list(disk.glob("*/*/whole/data"))), leftover.exists()) == (1, False)


def test_ranks_that_the_first_one_starts_share_its_copy(project):
    project.write("data", "")
    project.app("""
        import subprocess
        report(path=dist_runtime.stage("data", directory="disk"))
        if cfg.x == 0:
            subprocess.run([sys.executable, "app.py", "x=1"], env=os.environ | {"MASTER_PORT": "1"}, check=True)
    """)
    project.python("app.py").succeeds()
    first, second = project.reports()
    assert first["path"] == second["path"]


def test_a_long_copy_tells_its_progress(tmp_path, disk, monkeypatch, caplog):
    told = threading.Event()
    (tmp_path / "data").write_bytes(bytes(2_000_000))
    monkeypatch.setattr(copying, "REPORT_EVERY_S", 0.01)
    monkeypatch.setattr(copying.shutil, "copystat", lambda *_: told.wait())
    monkeypatch.setattr(
        copying.log,
        "filters",
        [lambda record: "100% of 2.0 MB" not in record.getMessage() or told.set() or True],
    )
    with caplog.at_level(logging.INFO):
        stage(tmp_path / "data", directory=disk)
    assert "2.0 MB in 1 files" in caplog.messages[-1]


def test_when_the_copying_rank_dies_another_starts_over(project):
    project.write("data/a", "first")
    project.write("data/b", "second")
    project.app("""
        if cfg.x == 1:
            import shutil
            shutil.copystat = lambda *_: (report(), time.sleep(1000))
        local = dist_runtime.stage("data", directory="disk")
        report(files=[path.read_text() for path in sorted(local.iterdir())])
    """)
    first = project.python("app.py", "x=1", SLURM_JOB_ID="7")
    project.await_reports(1)
    second = project.python("app.py", SLURM_JOB_ID="7")
    waiting = rf"-> FLOCK +ADVISORY +WRITE +{second.process.pid} "
    wait_for(lambda: re.search(waiting, Path("/proc/locks").read_text()), "the second to wait its turn")
    first.process.kill()
    second.succeeds()
    assert project.reports()[-1]["files"] == ["first", "second"]
    assert not list(project.path.glob("disk/*"))


def test_a_slow_copy_and_the_wait_for_it_are_no_hang(project):
    project.write("data", "slow")
    project.app("""
        import shutil
        from dist_runtime.protocol import progress
        shutil.copystat = lambda *_: time.sleep(5)
        progress.own.beat(1)
        return dist_runtime.stage("data").read_text()
    """)
    project.sweep(f"ranks_per_node=2 hang_timeout_s=2 max_restarts=0 {NO_TORCH}").succeeds()
    assert project.values() == ["slow"]


def test_the_copy_is_found_beside_other_files_and_under_each_name(tmp_path, disk):
    (tmp_path / "set.tar").touch()
    (tmp_path / "alias.tar").symlink_to("set.tar")
    local = stage(tmp_path / "set.tar", directory=disk)
    for name in "abcdefgh":
        (local.parent / name).touch()
    assert stage(tmp_path / "set.tar", directory=disk) == local
    assert stage(tmp_path / "alias.tar", directory=disk).name == "alias.tar"
