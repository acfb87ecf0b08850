"""Keeping two live runs from saving into one folder, where each would prune and resume the other's steps.

A run that writes there keeps a small file fresh: beside the folder, since apps list what is in it. There are
no locks, since the folder may be on NFS.
"""

import atexit
import contextlib
import os
import socket
import threading
import time
import uuid
from pathlib import Path

from msgspec import Struct

from dist_runtime.errors import CheckpointError
from dist_runtime.protocol import progress
from dist_runtime.rank import hydra_run, link
from dist_runtime.system import backoff, files, processes

TOUCH_EVERY_S = 10.0


class _Writer(Struct, frozen=True):
    run: str
    host: str
    pid: int
    since: float


_own: dict[Path, Path] = {}  # this process's file, by folder
_has_ended = threading.Event()


def occupy(folder: Path) -> None:
    """Note that this process saves there until it ends. Raises CheckpointError if a live run does already.

    If the disk refuses, nothing is noted, and the next call tries again.
    """
    if folder in _own:
        return
    ours = _Writer(str(hydra_run.output_dir()), socket.gethostname(), os.getpid(), time.time())
    above, prefix = folder.resolve().parent, f".{folder.resolve().name[:200]}.writer-"
    path = above / f"{prefix}{uuid.uuid4().hex[:12]}"
    try:
        above.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files.encode(ours))  # before looking, so that of two at once one sees the other
    except OSError:  # a save will say what is wrong with the folder
        with contextlib.suppress(OSError):
            path.unlink()
        return
    rival = None
    with contextlib.suppress(OSError):  # a file may be another user's
        others = [
            above / name for name in files.names_in(above) if name.startswith(prefix) and name != path.name
        ]
        rival = next(filter(None, (_if_alive(other, ours) for other in others)), None)
    if rival is not None:
        path.unlink(missing_ok=True)
        raise CheckpointError(
            f"The run in {rival.run} is saving into {folder} too, from process {rival.pid} on {rival.host}. "
            "Give each run its own directory. To begin from another's checkpoint, pass that as start_from."
        )
    if not _own:
        processes.start_thread(_keep_touching, "dist-runtime-occupancy")
    _own[folder] = path


def _if_alive(path: Path, ours: _Writer) -> _Writer | None:
    """The writer that a file stands for. If that has ended, the file is removed."""
    with contextlib.suppress(FileNotFoundError, files.DamagedRecord):
        writer = files.read(path, _Writer)
        if writer.run == ours.run and (link.current() or writer.host != ours.host):
            is_alive = False  # an earlier attempt
        elif writer.host == ours.host:
            is_alive = writer.pid != ours.pid and processes.lives_since(writer.pid, writer.since)
        else:
            is_alive = _is_touched(path)
        if is_alive:
            return writer
    path.unlink(missing_ok=True)
    return None


def _is_touched(path: Path) -> bool:
    def touched_at() -> float:
        with path.open("rb") as file:  # NFS answers a plain stat from its cache
            return os.fstat(file.fileno()).st_mtime

    before = touched_at()
    if time.time() - before > 30 * TOUCH_EVERY_S:
        return False
    with progress.own.busy():
        return any(touched_at() != before for _ in backoff.tries(2.5 * TOUCH_EVERY_S))


def _keep_touching() -> None:
    while not _has_ended.wait(TOUCH_EVERY_S):
        for path in list(_own.values()):
            with contextlib.suppress(OSError):
                os.utime(path)


@atexit.register
def leave() -> None:
    """Note that this process saves nowhere any more."""
    _has_ended.set()
    for path in _own.values():
        with contextlib.suppress(OSError):
            path.unlink()


os.register_at_fork(after_in_child=_own.clear)
