"""Snapshots in a world with no supervisor, and a kill in the middle of one."""

import itertools
import os
import signal
import sys
import threading

from dist_runtime.rank.checkpoint import host_buffer, node_memory, trigger, writers
from support import training

LINES = 300  # about as many as one snapshot of `training.train` runs in the two modules below

_WATCHED = {host_buffer.__file__, node_memory.__file__}


def keep_in_files(sharers=1):
    """Have a snapshot taken as often as can be, in files of the working folder that stand in for memory."""
    fds = [os.open(f"memory-{os.environ['RANK']}-{each}", os.O_RDWR | os.O_CREAT) for each in range(2)]
    memory = node_memory.NodeMemory(fds, sharers)
    node_memory.of_this_rank = lambda: memory
    trigger.FIRST_SNAPSHOT_S, trigger.snapshot_interval_s = 0, lambda *_: 0


def die_at_line(number):
    """Kill this process once the code of snapshots has run that many further lines, in any new thread too."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) >= number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_code.co_filename in _WATCHED else None

    threading.settrace(trace)
    sys.settrace(trace)


def train(at=(), **options):
    """`training.train`, which calls `at[step]()`. Returns its digest and the first step that it did."""
    keep_in_files()
    steps, actions = [], dict(at)

    def on_step(step, _indices):
        steps.append(step)
        writers.wait_for_all()
        actions.get(step, int)()

    return training.train(on_step, **options), steps[0]


def killed_in_a_snapshot(rank, line, **options):
    """Have one rank killed in a snapshot from step 8 on. One of the three steps before has had one."""
    return train({8: lambda: os.environ["RANK"] == str(rank) and die_at_line(line)}, **options)
