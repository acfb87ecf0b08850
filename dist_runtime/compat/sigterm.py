"""Outliving SIGTERM, in a rank and in its DataLoader workers.

Some of SLURM's process trackers, and torchrun, send the warning to every descendant. A worker that died
of it would raise in the rank before the rank could save. Yet `terminate()` must go on working, so a
worker takes the signal in a thread and looks at who sent it.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from dist_runtime.compat import guards, internals
from dist_runtime.system.processes import signal_mask

_TERM = {signal.SIGTERM}

_arrivals: int | None = None
_has_handled = False


def on_sigterm(callback: Callable[[], None]) -> None:
    """Have SIGTERM call back instead of ending this process or its loader workers."""

    def handle(_number: int, _frame: object) -> None:
        if signal.getsignal(signal.SIGTERM) is handle:  # else the app's handler has passed it on
            _take_arrivals()
        callback()

    def reset_in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, handle)
    os.register_at_fork(after_in_child=reset_in_child)
    shield_workers()


def note_arrivals() -> None:
    """Have Python note each signal in a pipe, so that we see a SIGTERM that the app's own handler takes."""
    global _arrivals
    _arrivals, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=_stop_noting)


def app_has_handled_one() -> bool:
    """Whether a SIGTERM has gone to a handler of the app's. If the app then ends, it has not finished."""
    global _has_handled
    _has_handled = _has_handled or signal.SIGTERM in _take_arrivals()
    return _has_handled


def _take_arrivals() -> bytes:
    with contextlib.suppress(BlockingIOError):
        return b"" if _arrivals is None else os.read(_arrivals, 2**16)
    return b""


def _stop_noting() -> None:
    global _arrivals
    _arrivals = None
    signal.set_wakeup_fd(-1)


def keeping_sigterm(register_handlers: Callable[[], None]) -> None:
    """Let Lightning register its signal handlers, but keep ours for SIGTERM.

    Lightning's own handler runs a collective at any instant, and then exits as if it had finished.
    """
    ours = signal.getsignal(signal.SIGTERM)
    with signal_mask(signal.SIG_BLOCK, _TERM):
        register_handlers()
        if signal.getsignal(signal.SIGTERM) is not ours:
            signal.signal(signal.SIGTERM, ours)


@functools.cache
def shield_workers() -> None:
    """Have the loader workers that start from now on ignore a SIGTERM from outside this process's tree."""
    guards.check(internals.PROCESS_START)
    start = BaseProcess.start
    # 0 is a sender outside our PID namespace.
    outsiders = frozenset({0, *(parent.pid for parent in psutil.Process().parents())})

    def start_shielded(process: Any) -> None:
        if not _forks(process):
            resource_tracker.ensure_running()  # now, since starting it unblocks SIGTERM
        own_run = vars(process).get("run")
        process.run = _Run(process, own_run, os.getpid(), outsiders)
        try:
            # The mask covers the child from its first instruction, through a spawned worker's imports.
            with signal_mask(signal.SIG_BLOCK, _TERM):
                start(process)
        finally:
            del process.run
            vars(process).update({"run": own_run} if own_run else {})

    BaseProcess.start = start_shielded  # type: ignore[method-assign, assignment]


@dataclass(frozen=True)
class _Run:
    """Stands in for a child's `run`. It is pickled to a spawned one."""

    process: Any
    own_run: Callable[[], None] | None
    parent_pid: int
    outsiders: frozenset[int]

    def __call__(self) -> None:
        if getattr(getattr(self.process, "_target", None), "__name__", None) == "_worker_loop":
            threading.Thread(target=self._judge_senders, name="dist-runtime-shield", daemon=True).start()
            _unblock_for_subprocesses()
        else:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
        (self.own_run or functools.partial(type(self.process).run, self.process))()

    def _judge_senders(self) -> None:
        while (sender := signal.sigwaitinfo(_TERM).si_pid) in self.outsiders:
            pass
        # As torch's own handler has it: only the loader may end a worker without an error.
        os._exit(0 if sender == self.parent_pid else 128 + signal.SIGTERM)


def _forks(process: Any) -> bool:
    return (getattr(process, "_start_method", None) or multiprocessing.get_start_method()) == "fork"


def _unblock_for_subprocesses() -> None:
    """Unblock SIGTERM for what this worker starts.

    A decoder that a data set starts would inherit the mask, and could never be terminated.
    """
    unblocked = signal_mask(signal.SIG_UNBLOCK, _TERM)
    subprocess.Popen.__init__ = unblocked(subprocess.Popen.__init__)  # type: ignore[method-assign]
