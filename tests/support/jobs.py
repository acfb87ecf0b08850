"""A job's context with a stand-in for SLURM, and a clock that moves only when code sleeps."""

import time
from dataclasses import dataclass, field, replace

from msgspec import structs

from dist_runtime.node.context import JobContext
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import (
    FORMAT,
    Author,
    Batch,
    Code,
    Group,
    Layout,
    Pickled,
    Plan,
    Policy,
    Run,
    Slots,
    Submission,
    Sweep,
)
from dist_runtime.scheduler.interface import JobView, Task, life_of
from dist_runtime.scheduler.slurm import SlurmScheduler
from dist_runtime.system import files


@dataclass
class FakeJob:
    """It answers with `views` in turn, and then repeats the last."""

    task: Task
    views: list = field(default_factory=lambda: [JobView("running")])
    next_job: object = "7"  # or the error that `carry_on` raises
    is_foreground: bool = False
    calls: list = field(default_factory=list)
    others: dict = field(default_factory=dict)
    others_keep_off: list = field(default_factory=list)

    def view(self):
        return self.views.pop(0) if len(self.views) > 1 else self.views[0]

    def peers(self):
        return self.others

    def cancel_pending(self, job_ids):
        self.calls.append(("cancel_pending", job_ids))

    def avoidable(self, nodes, batch, script):
        return nodes

    def keep_others_off(self, nodes, batches):
        self.others_keep_off = nodes

    def carry_on(self, batch, script, avoided, *, prefers_successor):
        self.calls.append(("carry_on", avoided, prefers_successor))
        if isinstance(self.next_job, Exception):
            raise self.next_job
        return self.next_job

    def withdraw(self, successor):
        self.calls.append(("withdraw", successor))

    def give_way(self, successor):
        self.calls.append(("give_way", successor))


class FakeSite(SlurmScheduler):
    """SLURM as the login node sees it."""

    def __init__(self):
        super().__init__()
        self.queue, self.released, self.cancelled = {}, [], []

    def look(self, jobs):
        return self.queue

    def release(self, job_id, submission):
        self.released.append(job_id)

    def cancel(self, jobs):
        self.cancelled += jobs


def make_context(folder, *, nodes=2, runs=1, **job):
    name, hosts = str(folder), [f"node{number}" for number in range(nodes)]
    sweep = Sweep(FORMAT, "id", 0, name, False, "python", "", Pickled([]), [], name, "app", None, [], [])
    layout, policy = Layout(nodes, 1, 1, 0, "cpu", None), Policy(None, None, 60, [], 120, None, None, None)
    planned = [Run(index, [], name, str(index), {}, []) for index in range(runs)]
    batch = Batch(0, 0, Author("", 0, 0, 0), Code([]), layout, policy, runs, planned)
    return JobContext(
        SweepRecord(folder), sweep, batch, FakeJob(Task("7", "7-0", 0, 0, 0, hosts[0], hosts, 1), **job)
    )


def make_queue_context(
    folder, *, runs, slots, per_gpu=1, job_id="7_0", restarts=0, search=None, share=None, **job
):
    """One life of a job of array 7, which has two that share the runs."""
    context = make_context(folder, nodes=1, runs=runs, next_job=job_id, **job)
    task = replace(context.job.task, job_id=job_id, life=f"{job_id}-{restarts}", restarts=restarts)
    batch = structs.replace(
        context.batch,
        slots=Slots(slots, per_gpu),
        queue=0,
        search=search,
        runs_per_job=share or -(-runs // 2),
    )
    record = context.sweep_record
    if record.add_plan(Plan(0, 0, Code([]), [Group({}, batch.runs, search)])):
        files.write(record.batch_file(0), batch)
        files.write(record.submission_file(0), Submission("7"))
    return replace(context, batch=batch, job=replace(context.job, task=task))


def restarted(context, restarts):
    """A later life of the same job."""
    task = replace(context.job.task, life=life_of(context.job.task.job_id, restarts), restarts=restarts)
    return replace(context, job=replace(context.job, task=task, calls=[]))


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
