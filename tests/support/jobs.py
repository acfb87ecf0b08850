"""A job's context with a stand-in for SLURM, and a clock that moves only when code sleeps."""

import time
from dataclasses import dataclass, field

from dist_runtime.node.context import JobContext
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT, Author, Batch, Code, Layout, Pickled, Policy, Run, Sweep
from dist_runtime.scheduler.interface import JobView, Task


@dataclass
class FakeJob:
    """It answers with `views` in turn, and then repeats the last."""

    task: Task
    views: list = field(default_factory=lambda: [JobView("running")])
    next_job: object = "7"  # or the error that `carry_on` raises
    is_foreground: bool = False
    calls: list = field(default_factory=list)
    others_keep_off: list = field(default_factory=list)

    def view(self):
        return self.views.pop(0) if len(self.views) > 1 else self.views[0]

    def avoidable(self, nodes, batch, script):
        return nodes

    def keep_others_off(self, nodes, batches):
        self.others_keep_off = nodes

    def carry_on(self, batch, script, avoided, *, has_lost_node):
        self.calls.append(("carry_on", avoided, has_lost_node))
        if isinstance(self.next_job, Exception):
            raise self.next_job
        return self.next_job

    def withdraw(self, successor):
        self.calls.append(("withdraw", successor))

    def give_way(self, successor):
        self.calls.append(("give_way", successor))


def make_context(folder, *, nodes=2, runs=1, **job):
    name, hosts = str(folder), [f"node{number}" for number in range(nodes)]
    sweep = Sweep(FORMAT, "id", 0, name, False, "python", "", Pickled([]), [], name, "app", None, [], [])
    layout, policy = Layout(nodes, 1, 1, 0, "cpu", None), Policy(None, None, 60, [], 120, None, None, None)
    planned = [Run(index, [], name, str(index), {}, []) for index in range(runs)]
    batch = Batch(0, 0, Author("", 0, 0, 0), Code([]), layout, policy, runs, planned)
    return JobContext(
        SweepRecord(folder), sweep, batch, FakeJob(Task("7", "7-0", 0, 0, 0, hosts[0], hosts, 1), **job)
    )


class FakeClock:
    """Stands in for the `time` module."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return time.time() + self.now

    def sleep(self, seconds):
        self.now += seconds
