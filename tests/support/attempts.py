"""A loop as an unbroken run and as a series of attempts, in forked worlds."""

import os
import signal

from dist_runtime import Interrupted
from dist_runtime.rank.checkpoint import writers
from support.ranks import run_ranks


class Crash(Exception):
    pass


def crash_at(step):
    return "crash", step


def attempt(ranks, folder, loop, stop=None):
    """Run `loop(at)`, which calls `at(step)` just before each boundary. Returns each rank's ending."""

    def at(step):
        if stop == step:
            os.kill(os.getpid(), signal.SIGTERM)
        elif stop == crash_at(step):
            writers.wait_for_all()
            raise Crash

    folder.mkdir(exist_ok=True)
    endings = run_ranks(ranks, folder, lambda: loop(at))
    for ending in endings:
        assert ending.error is None or isinstance(ending.error, Interrupted | Crash), ending.traceback
    return endings


def interrupted(ranks, folder, loop, stops):
    """Each rank's value after an attempt for each stop, and a last one."""
    for stop in stops:
        assert all(ending.error for ending in attempt(ranks, folder, loop, stop)), (
            f"it did not stop at {stop}"
        )
    return [ending.value for ending in attempt(ranks, folder, loop)]


def assert_exact(ranks, folder, loop, stops):
    """Returns the values, which the interruptions have not changed. Nothing may be warned of."""
    endings = attempt(ranks, folder / "unbroken", loop)
    assert [(ending.error, ending.log) for ending in endings] == [(None, [])] * ranks
    unbroken = [ending.value for ending in endings]
    assert interrupted(ranks, folder / "broken", loop, stops) == unbroken
    return unbroken


def warnings_of(ranks, folder, loop, stop=None):
    """What rank 0 has been warned of in one attempt."""
    return "\n".join(attempt(ranks, folder, loop, stop)[0].log)
