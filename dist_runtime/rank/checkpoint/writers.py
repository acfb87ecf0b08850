"""The threads that write checkpoints in the background."""

import threading
from collections.abc import Callable

from dist_runtime.system import processes

_NAME = "dist-runtime-checkpoint"


def start(write: Callable[[], None]) -> None:
    """Run a write in a thread of its own."""
    # No daemon, so that a process which ends meanwhile finishes the save first.
    processes.start_thread(write, _NAME, daemon=False)


def wait_for_all() -> None:
    """Wait for the writes of every Checkpointer, since an earlier one may commit to the same folder."""
    for thread in threading.enumerate():
        if thread.name == _NAME:
            thread.join()
