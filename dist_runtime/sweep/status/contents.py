"""What a sweep consists of: its plans, their batches and queues, and each run's place among them."""

import contextlib
import math
import socket
import time
from pathlib import Path
from typing import TypeVar

from dist_runtime.record.folder import RunRecord, SweepRecord
from dist_runtime.record.plan import Author, Batch, Group, Plan, Run, Submission
from dist_runtime.record.queue import QueueRecord
from dist_runtime.record.search import Search
from dist_runtime.scheduler.interface import Scheduler, Unreachable
from dist_runtime.sweep.status.queues import QueueJobs
from dist_runtime.sweep.status.run_state import NOT_SUBMITTED, RunState
from dist_runtime.system import files, processes

T = TypeVar("T")

_LONGEST_SBATCH_S = 600
_SEARCH_EVERY_S = 10


class SweepContents:
    """The plans and batches that were on record at the last `read`.

    Attributes:
        placed: Each run by index, as its latest plan and batch have it, before its own record is read.
        problems: Why a file could not be read, by its path.
    """

    def __init__(self, record: SweepRecord, scheduler: Scheduler) -> None:
        self._record, self._scheduler = record, scheduler
        self.plans: dict[int, Plan] = {}
        self.batches: dict[int, tuple[Batch, Submission | None]] = {}
        self.placed: dict[int, RunState] = {}
        self.problems: dict[Path, str] = {}
        self._groups: dict[tuple[int, int], int] = {}  # each run's place in each of its plans
        self._queues: dict[tuple[int, int], QueueJobs] = {}  # by plan and group
        self._plan_numbers: set[int] = set()
        self._searches: dict[int, tuple[float, bool]] = {}  # for a batch's job: when, and if SLURM answered

    @property
    def search(self) -> Search | None:
        """What the sweep's runs are trials of, if anything."""
        return next(
            (group.search for _, plan in sorted(self.plans.items(), reverse=True) for group in plan.groups),
            None,
        )

    @property
    def next_plan(self) -> int:
        """The number after those of the plans that were there at the last look, damaged ones too."""
        return max(self._plan_numbers, default=-1) + 1

    def first_form_of(self, view: RunState) -> Run:
        """The run as it was first planned, before any `resume --set`."""
        number = min(plan for plan in self.plans if (plan, view.index) in self._groups)
        runs = self.plans[number].groups[self._groups[number, view.index]].runs
        return next(run for run in runs if run.index == view.index)

    def group_of(self, view: RunState) -> Group:
        return self.plans[view.plan].groups[self.place_of(view)]

    def place_of(self, view: RunState) -> int:
        """The number of the run's group in its plan."""
        return self._groups[view.plan, view.index]

    def read_queues(self) -> list[QueueJobs]:
        """All of the sweep's queues, also those whose runs have ended."""
        for queue in self._queues.values():
            queue.read(self.batches.values())
        return list(self._queues.values())

    def read(self) -> bool:
        """Read what is new. True if there was any."""
        before = len(self.plans), {number: sent for number, (_, sent) in self.batches.items()}
        self._plan_numbers = set(self._record.numbers("plans"))
        for number in self._plan_numbers - self.plans.keys():
            if plan := self._read_file(self._record.plan_file(number), Plan):
                self.plans[number] = plan
        self.batches = {number: pair for number, pair in self.batches.items() if pair[1] is not None}
        for number in set(self._record.numbers("batches")) - self.batches.keys():
            if batch := self._read_file(self._record.batch_file(number), Batch):
                self._take_batch(batch)
        if before == (len(self.plans), {number: sent for number, (_, sent) in self.batches.items()}):
            return False
        self._place()
        return True

    def _take_batch(self, batch: Batch) -> None:
        """Find a batch's job, and note the batch if it has one or may yet get one.

        One with no answer on record is being submitted, or its author was killed around its sbatch.
        """
        # Asked first: once the author is gone, it has written all that it will.
        is_in_hand = _is_at_work(batch.author)
        path = self._record.submission_file(batch.number)
        sent = self._read_file(path, Submission)
        searched_at, was_answered = self._searches.get(batch.number, (-math.inf, False))
        if sent is None and not is_in_hand and time.monotonic() - searched_at < _SEARCH_EVERY_S:
            is_in_hand = not was_answered
        elif sent is None and not is_in_hand:
            try:
                sent = self._scheduler.find(
                    self._record.script_file(batch.number), batch.author.uid
                ) or self._trace(batch)
            except Unreachable:
                is_in_hand = True
            self._searches[batch.number] = time.monotonic(), not is_in_hand
            if sent is not None:
                self.problems.pop(path, None)
        if sent is not None or is_in_hand:
            self.batches[batch.number] = batch, sent

    def _trace(self, batch: Batch) -> Submission | None:
        """Find a job that has left the queue, by the runs that it claimed."""
        records = (self._record.run(run.index) for run in batch.runs)
        owners = (record.owner(batch.plan) for record in records if not _is_handed_back(record))
        if batch.queue is not None:
            (queue := QueueJobs(QueueRecord(self._record, batch.plan, batch.queue))).read([])
            owners = (life.job_id for life in queue.lives.values() if life.batch == batch.number)
        return next((Submission(owner.partition("_")[0]) for owner in owners if owner), None)

    def _place(self) -> None:
        for batch, _ in self.batches.values():
            if batch.queue is not None and (batch.plan, batch.queue) not in self._queues:
                self._queues[batch.plan, batch.queue] = QueueJobs(
                    QueueRecord(self._record, batch.plan, batch.queue)
                )
        claims = []
        for plan in self.plans.values():
            for place, group in enumerate(plan.groups):
                self._groups |= {(plan.number, run.index): place for run in group.runs}
                queue = self._queues.get((plan.number, place))
                claims += [
                    RunState(run, plan.number, reason=NOT_SUBMITTED, queue=queue) for run in group.runs
                ]
        for _, (batch, sent) in sorted(self.batches.items()):
            queue = None if batch.queue is None else self._queues[batch.plan, batch.queue]
            reason = "" if sent else "being submitted"
            for place, run in enumerate(batch.runs):
                job_id = batch.job_id(sent, place // batch.runs_per_job) if sent else None
                claims.append(RunState(run, batch.plan, "pending", reason, batch, sent, job_id, queue=queue))
        self.placed = {view.index: view for view in sorted(claims, key=lambda view: (view.index, view.plan))}

    def _read_file(self, path: Path, kind: type[T]) -> T | None:
        """None if the file is missing, or damaged and so among the `problems`."""
        self.problems.pop(path, None)
        try:
            return files.read_if_present(path, kind)
        except files.DamagedRecord as error:
            self.problems[path] = str(error)
            return None


def _is_handed_back(record: RunRecord) -> bool:
    with contextlib.suppress(files.DamagedRecord):
        return (status := record.read_status()) is not None and status.handed_back_by is not None
    return False


def _is_at_work(author: Author) -> bool:
    if author.host == socket.gethostname():
        return processes.lives_since(author.pid, author.at)
    return time.time() - author.at < _LONGEST_SBATCH_S
