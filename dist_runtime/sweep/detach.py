"""Walking away from a sweep: on purpose, by Ctrl-C, or with a lost connection."""

import contextlib
import logging
import os
import shlex
import signal
from collections.abc import Callable, Iterator

from dist_runtime.sweep.status.display import printable
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.system import processes

log = logging.getLogger(__name__)


class _Left(KeyboardInterrupt):
    """Raised by a signal that ends the wait. Its argument is the signal's number."""


def next_commands(sweep_state: SweepState, *verbs: str) -> str:
    """`dist-sweep` commands for this sweep, one to a line."""
    folder = printable(shlex.quote(str(sweep_state.record.sweep_dir)))
    return "".join(f"\n  dist-sweep {verb} {folder}" for verb in verbs)


def farewell(sweep_state: SweepState) -> str:
    """What goes on without this process, and how to come back to it."""
    views = sweep_state.look(asking=False)
    if not views:
        return "Nothing was submitted."
    if _run_here(sweep_state):
        return f"Stopped. To go on from the checkpoints:{next_commands(sweep_state, 'resume')}"
    jobs = sweep_state.jobs_of(view for view in views if view.is_live)
    arrays = dict.fromkeys(job_id.partition("_")[0] for job_id in jobs)
    text = (
        f"The jobs ({' '.join(arrays) or 'none yet'}) go on without this process. To come back, or end them:"
    )
    text += next_commands(sweep_state, "status", "wait", "cancel")
    if left := sum(view.is_live and view.job_id is None for view in views):
        text += f"\n{left} runs are not submitted. `wait` feeds them in, and so does:"
        text += next_commands(sweep_state, "resume")
    return text


def quietly(sweep_state: SweepState, caveat: str = "") -> contextlib.AbstractContextManager[None]:
    """Turn Ctrl-C, a hang-up and SIGTERM into a farewell and an exit status."""

    def say_farewell() -> None:
        for view in _run_here(sweep_state):
            if view.is_live:  # it would count as failed
                sweep_state.record.run(view.index).cancel(view.plan)
        log.warning("%s", f"{farewell(sweep_state)}\n{caveat}".rstrip())

    return exiting_on_signals(say_farewell)


@contextlib.contextmanager
def exiting_on_signals(before_exit: Callable[[], None]) -> Iterator[None]:
    """Have Ctrl-C, a hang-up and SIGTERM unwind the block, call back, and exit with the signal's status."""

    def leave(number: int, _frame: object) -> None:
        raise _Left(number)

    fatal = [each for each in (signal.SIGHUP, signal.SIGTERM) if signal.getsignal(each) is signal.SIG_DFL]
    with processes.handling(fatal, leave):
        try:
            yield
        except KeyboardInterrupt as left:
            before_exit()
            raise SystemExit(128 + (left.args[0] if isinstance(left, _Left) else signal.SIGINT)) from None


def _run_here(sweep_state: SweepState) -> list[RunState]:
    """The runs that end with this process."""
    views = sweep_state.look(asking=False) if sweep_state.is_local else []
    return [view for view in views if view.batch and view.batch.author.pid == os.getpid()]
