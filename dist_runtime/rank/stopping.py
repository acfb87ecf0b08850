"""`should_stop()`: from a notice, wherever it comes from, to the same step on every rank."""

import atexit
import contextlib
import os
import threading

import torch.distributed as dist

from dist_runtime.compat import sigterm
from dist_runtime.protocol import progress
from dist_runtime.protocol.rank_messages import Listening, Saved
from dist_runtime.rank import link, stores
from dist_runtime.rank.agreement import Agreement

_agreement: Agreement | None = None
_has_notice = False
_was_answered = False
_answered_at: int | None = None


def should_stop(step: int | None = None) -> bool:
    """Whether to save now and return. Call it once per step on every rank, in place of a `Checkpointer`.

    It turns true at the same call on every rank, and stays true.

    Args:
        step: The steps done so far. A run that reaches its time limit goes on as long as this grows.
    """
    agreement = _agreement or listen()
    step = None if step is None else int(step)
    progress.own.beat(step)
    agreement.boundary()
    if agreement.must_stop:
        answer(step)
    return agreement.must_stop


def answer(step: int | None) -> None:
    """Note that the app has been told to stop. It is interrupted and not finished, however it leaves."""
    global _was_answered, _answered_at
    _was_answered, _answered_at = True, step
    if supervisor := link.current():
        supervisor.stopped_at = Saved(step)


def was_answered() -> bool:
    """Whether the app has been told to stop."""
    return _was_answered


def answered_at() -> int | None:
    """The step at which the app was told to stop, if it has been and had given one."""
    return _answered_at


def listen() -> Agreement:
    """This run's agreement. The first call starts the handling of stop signals."""
    global _agreement
    if _agreement is None:
        _agreement = Agreement(*stores.of_this_run("agreement"))
        # Registered anew, so that it runs before the store's own farewell.
        atexit.unregister(end_run)
        atexit.register(end_run)
        if supervisor := link.current():
            supervisor.send(Listening())
            supervisor.on_stop(_on_supervisors_notice)
        elif threading.current_thread() is threading.main_thread():
            sigterm.on_sigterm(_on_notice)
        if _has_notice:
            _agreement.want_stop()
    return _agreement


def end_run() -> None:
    """Close the agreement, so that the next run in this process counts its steps from the start."""
    global _agreement
    agreement, _agreement = _agreement, None
    if agreement is not None:
        agreement.close()


def _on_notice() -> None:
    global _has_notice
    _has_notice = True
    if agreement := _agreement:
        agreement.want_stop()


def _on_supervisors_notice() -> None:
    _on_notice()
    if agreement := _agreement:
        with contextlib.suppress(dist.DistError):
            agreement.propose()


def _forget() -> None:
    global _agreement
    _agreement = None


os.register_at_fork(after_in_child=_forget)
