"""Where every run of a sweep stands: by its record, and by the scheduler for jobs that say nothing."""

import contextlib
import errno
import functools
import math
import re
import socket
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from dist_runtime.record import metrics
from dist_runtime.record.folder import RunRecord, SweepRecord
from dist_runtime.record.plan import Author, Batch, Group, Plan, Run, Submission
from dist_runtime.record.queue import QueueRecord
from dist_runtime.record.search import Point, Search
from dist_runtime.scheduler import backends
from dist_runtime.scheduler.interface import Queued, Unreachable
from dist_runtime.scheduler.logs import last_words_of
from dist_runtime.search import space
from dist_runtime.sweep.status.queues import Jobs, QueueJobs
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system import disk, files, processes

T = TypeVar("T")

_LONGEST_SBATCH_S = 600
_SEARCH_EVERY_S = 10
_NOT_SUBMITTED = "not submitted yet"
_HELD_BY_SLURM = re.compile("failed.requeued.held|JobHoldMaxRequeue")


class SweepState:
    """Reads the state of all runs of a sweep.

    It reads again only what can have changed, so that watching stays cheap for any size.
    """

    def __init__(self, record: SweepRecord, *, is_local: bool) -> None:
        self.record, self.is_local = record, is_local
        self.scheduler = backends.make_scheduler(is_local=is_local)
        self.plans: dict[int, Plan] = {}
        self.batches: dict[int, tuple[Batch, Submission | None]] = {}
        self.problems: dict[Path, str] = {}
        self.queue: dict[str, Queued] | None = None  # as last seen; None if the scheduler did not answer
        self._groups: dict[tuple[int, int], int] = {}  # each run's place in each of its plans
        self._queues: dict[tuple[int, int], QueueJobs] = {}  # by plan and group
        self._plan_numbers: set[int] = set()
        self._has_search = False
        self._points: dict[int, Point] = {}
        self._asked_about: set[str] = set()
        self._placed: dict[int, RunState] = {}
        self._settled: dict[int, RunState] = {}
        self._attempts_when_asked: dict[int, int] = {}
        self._seen_alive: dict[str, float] = {}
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

    def jobs_of(self, views: Iterable[RunState]) -> Jobs:
        """The jobs that have these runs, or may get them."""
        jobs, queues = {}, set()
        for view in views:
            if view.queue is not None:
                queues.add(view.queue)
            elif view.job_id and view.batch and view.submission:
                jobs[view.job_id] = view.batch, view.submission
        return jobs | {job_id: job for queue in queues for job_id, job in queue.jobs.items()}

    def read_queues(self) -> list[QueueJobs]:
        """All of the sweep's queues, also those whose runs have ended."""
        for queue in self._queues.values():
            queue.read(self.batches.values())
        return list(self._queues.values())

    def look(self, *, asking: bool = True, about_all: bool = False) -> list[RunState]:
        """The state of each run, by index. With `asking`, it asks the scheduler too.

        With `about_all`, `queue` also has the jobs of runs that have ended.
        """
        self._read_plans_and_batches()
        started = set(self.record.numbers("runs"))
        views = [
            self._settled.get(index) or self._read(view, index in started)
            for index, view in self._placed.items()
        ]
        queues = {view.queue for view in views if view.queue and (view.is_live or about_all)}
        for queue in queues:
            queue.read(self.batches.values())
        if asking:
            jobs = self.jobs_of(view for view in views if view.is_live or about_all)
            self.queue, self._asked_about = self.scheduler.look(jobs) if jobs else {}, set(jobs)
            alive = (job_id for job_id, queued in (self.queue or {}).items() if not queued.is_over)
            self._seen_alive |= dict.fromkeys(alive, time.time())
            self._attempts_when_asked = {view.index: len(view.attempts) for view in views}
        for queue in queues:
            if asking and not any(map(self._may_be_alive, queue.jobs)):
                queue.read(self.batches.values())  # the last may have named a successor as it ended
            queue.sort_out(self._may_be_alive, self._ended_at)
        views = [self._judge(view, asking) if view.is_live else view for view in map(_with_its_job, views)]
        # A trial may have been claimed just as its search was halted.
        self._settled = {view.index: view for view in views if not (view.is_live or view.is_halted)}
        return views

    def _read_plans_and_batches(self) -> None:
        before = len(self.plans), {number: sent for number, (_, sent) in self.batches.items()}
        self._plan_numbers = set(self.record.numbers("plans"))
        for number in self._plan_numbers - self.plans.keys():
            if plan := self._tolerating(self.record.plan_file(number), lambda path: files.read(path, Plan)):
                self.plans[number] = plan
        self.batches = {number: pair for number, pair in self.batches.items() if pair[1] is not None}
        for number in set(self.record.numbers("batches")) - self.batches.keys():
            if batch := self._tolerating(
                self.record.batch_file(number), lambda path: files.read(path, Batch)
            ):
                self._take_batch(batch)
        if before != (len(self.plans), {number: sent for number, (_, sent) in self.batches.items()}):
            self._place()

    def _take_batch(self, batch: Batch) -> None:
        """Find a batch's job, and note the batch if it has one or may yet get one.

        One with no answer on record is being submitted, or its author was killed around its sbatch.
        """
        # Asked first: once the author is gone, it has written all that it will.
        is_in_hand = _is_at_work(batch.author)
        path = self.record.submission_file(batch.number)
        sent = self._tolerating(path, lambda path: files.read(path, Submission))
        searched_at, was_answered = self._searches.get(batch.number, (-math.inf, False))
        if sent is None and not is_in_hand and time.monotonic() - searched_at < _SEARCH_EVERY_S:
            is_in_hand = not was_answered
        elif sent is None and not is_in_hand:
            try:
                sent = self.scheduler.find(
                    self.record.script_file(batch.number), batch.author.uid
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
        records = (self.record.run(run.index) for run in batch.runs)
        owners = (record.owner(batch.plan) for record in records if not _is_handed_back(record))
        if batch.queue is not None:
            (queue := QueueJobs(QueueRecord(self.record, batch.plan, batch.queue))).read([])
            owners = (life.job_id for life in queue.lives.values() if life.batch == batch.number)
        return next((Submission(owner.partition("_")[0]) for owner in owners if owner), None)

    def _place(self) -> None:
        for batch, _ in self.batches.values():
            if batch.queue is not None and (batch.plan, batch.queue) not in self._queues:
                self._queues[batch.plan, batch.queue] = QueueJobs(
                    QueueRecord(self.record, batch.plan, batch.queue)
                )
        self._has_search = self.search is not None
        claims = []
        for plan in self.plans.values():
            for place, group in enumerate(plan.groups):
                self._groups |= {(plan.number, run.index): place for run in group.runs}
                queue = self._queues.get((plan.number, place))
                claims += [
                    RunState(run, plan.number, reason=_NOT_SUBMITTED, queue=queue) for run in group.runs
                ]
        for _, (batch, sent) in sorted(self.batches.items()):
            queue = None if batch.queue is None else self._queues[batch.plan, batch.queue]
            reason = "" if sent else "being submitted"
            for place, run in enumerate(batch.runs):
                job_id = batch.job_id(sent, place // batch.runs_per_job) if sent else None
                claims.append(RunState(run, batch.plan, "pending", reason, batch, sent, job_id, queue=queue))
        self._placed = {view.index: view for view in sorted(claims, key=lambda view: (view.index, view.plan))}
        # A queue's new job takes up the runs that its other jobs have left.
        self._settled = {
            index: view
            for index, view in self._settled.items()
            if view.plan == self._placed[index].plan and not (view.queue and view.state != "completed")
        }

    def _read(self, view: RunState, has_record: bool = True) -> RunState:
        if not has_record:
            return view
        record = self.record.run(view.index)
        try:
            view = self._with_point(view)
            status = record.read_status()
            is_cancelled = not (status and status.has_completed(view.run)) and record.is_cancelled(view.plan)
        except files.DamagedRecord as error:
            return replace(view, reason=str(error), is_damaged=True)
        except OSError as error:
            return replace(
                view, reason=f"its record cannot be read just now: {error.strerror}", submission=None
            )
        latest = metrics.read_latest(record.metrics_file)
        view = replace(view, status=status, metrics=latest, is_cancel_asked=is_cancelled)
        if status is not None and status.plan == view.plan and status.handed_back_by is not None:
            if view.batch is None or view.batch.number <= status.handed_back_by:
                view = replace(view, reason=status.reason, batch=None, submission=None, job_id=None)
        elif status is not None and (status.plan >= view.plan or status.has_completed(view.run)):
            view = replace(view, state=status.state, reason=status.reason, job_id=status.job_id)
        return (
            replace(view, state="cancelled", reason="it was cancelled")
            if is_cancelled and view.state == "pending"
            else view
        )

    def _with_point(self, view: RunState) -> RunState:
        if not self._has_search:
            return view
        if view.index not in self._points and (
            point := files.read_if_present(self.record.run(view.index).point_file, Point)
        ):
            self._points[view.index] = point
        return (
            replace(view, run=space.with_point(view.run, self._points[view.index]))
            if view.index in self._points
            else view
        )

    def _judge(self, view: RunState, is_fresh: bool) -> RunState:
        if view.job_id is None or view.submission is None or self.queue is None:
            return view
        queued = self.queue.get(view.job_id)
        if queued is not None and not queued.is_over:
            is_outdated = len(view.attempts) != self._attempts_when_asked.get(view.index)
            return view if is_outdated else _waiting(view, queued)
        if view.queue and view.job_id not in self._asked_about:
            return view
        if self._may_be_outdated(view, queued):
            return replace(view, reason=f"job {view.job_id} has ended, and its record may not show yet")
        if not is_fresh:
            return view
        # Whatever a job that was over by then has written, we read now.
        again = _with_its_job(self._read(self._placed[view.index]))
        if not again.is_live or again.job_id != view.job_id or again.submission is None:
            return again
        ended = _abandoned(again, queued, self.record.run(view.index).is_cancelled(view.plan))
        return (
            replace(ended, reason=self._disk_trouble() + ended.reason) if ended.state == "failed" else ended
        )

    def _may_be_alive(self, job_id: str) -> bool:
        if self.queue is None or job_id not in self._asked_about:
            return True
        return job_id in self.queue and not self.queue[job_id].is_over

    def _ended_at(self, job_id: str) -> float:
        queued = (self.queue or {}).get(job_id)
        return (queued and queued.ended) or self._seen_alive.get(job_id, 0)

    def _may_be_outdated(self, view: RunState, queued: Queued | None) -> bool:
        """Whether a job has ended so lately that a cache may still hide what it wrote last."""
        if view.job_id is None or view.batch is None or self.is_local:
            return False
        ended = (queued and queued.ended) or self._seen_alive.get(view.job_id, view.batch.author.at)
        is_odd = queued is not None and queued.state == "COMPLETED"  # such a job has written its result
        return time.time() - ended < disk.CACHE_S and (is_odd or self._has_caches)

    @functools.cached_property
    def _has_caches(self) -> bool:
        return disk.may_show_stale_files(self.record.path)

    def _disk_trouble(self) -> str:
        try:
            disk.probe(self.record.path)
        except OSError as error:
            if error.errno != errno.EACCES:  # it may be another user's sweep
                return f"{self.record.sweep_dir} cannot be written ({error.strerror}), and "
        return ""

    def _tolerating(self, path: Path, read: Callable[[Path], T]) -> T | None:
        self.problems.pop(path, None)
        with contextlib.suppress(FileNotFoundError):
            try:
                return read(path)
            except files.DamagedRecord as error:
                self.problems[path] = str(error)
        return None


def _with_its_job(view: RunState) -> RunState:
    """Give a queue's run the job by which to judge it: its own, another that may take it, or the last."""
    queue = view.queue
    if (
        queue is not None
        and queue.why_halted
        and view.is_live
        and not (view.last and view.job_id in queue.alive)
    ):
        return replace(view, state="cancelled", reason=queue.why_halted)
    if queue is None or not view.is_live or view.job_id is None:
        return view
    if view.job_id in queue.alive:
        batch, submission = queue.jobs[view.job_id]
        return replace(view, batch=batch, submission=submission)
    if view.is_cancel_asked:
        return replace(view, state="cancelled", reason="it was cancelled")
    if not queue.alive and (queue.is_being_submitted or queue.is_handed_back):
        on_its_way = view.batch if queue.is_being_submitted else None
        return replace(
            view, state="pending", reason=_NOT_SUBMITTED, batch=on_its_way, submission=None, job_id=None
        )
    job_id = next(iter(queue.alive), queue.last_to_end)
    if job_id is None:
        return view
    batch, submission = queue.jobs[job_id]
    return replace(view, state="pending", batch=batch, submission=submission, job_id=job_id)


def _is_handed_back(record: RunRecord) -> bool:
    with contextlib.suppress(files.DamagedRecord):
        return (status := record.read_status()) is not None and status.handed_back_by is not None
    return False


def _is_at_work(author: Author) -> bool:
    if author.host == socket.gethostname():
        return processes.lives_since(author.pid, author.at)
    return time.time() - author.at < _LONGEST_SBATCH_S


def _waiting(view: RunState, queued: Queued) -> RunState:
    if view.is_damaged or queued.state != "PENDING" or not queued.reason:
        return view
    is_successor = view.submission and str(view.job_id).partition("_")[0] != view.submission.id
    if _HELD_BY_SLURM.search(queued.reason) or (is_successor and queued.reason == "JobHeldUser"):
        reason = f"{queued.reason}; to start it: scontrol release {view.job_id}"
        return replace(view, state="pending", reason=reason, is_held=True)
    # SLURM 22.05 can say so of a requeued job whose request an identical new job is granted.
    if queued.reason == "BadConstraints" and view.last and view.last.job_id == view.job_id:
        reason = f"{queued.reason}; `dist-sweep wait` replaces the job"
        return replace(view, state="pending", reason=reason, is_stuck=True)
    return replace(view, state="pending", reason=queued.reason)


def _abandoned(view: RunState, queued: Queued | None, is_cancelled: bool) -> RunState:
    if view.is_damaged:
        return replace(view, state="failed")
    if is_cancelled or (queued is not None and queued.state == "CANCELLED"):
        return replace(view, state="cancelled", reason=f"job {view.job_id} was cancelled")
    if queued is None:
        how = "is gone"
    else:  # a state of SLURM's, or the words for a local supervisor's exit
        how = f"ended as {queued.state}" if queued.state.isupper() else queued.state
    last_words = last_words_of(view.batch, str(view.job_id))
    before = f" (before that, {view.reason})" if view.reason else ""
    more = f" Its logs end with:\n{last_words}" if last_words else ""
    if not last_words and not view.attempts and "FAILED" in how:
        more = " It wrote no log. Is the sweep folder on a file system that the nodes share?"
    return replace(view, state="failed", reason=f"job {view.job_id} {how} and left no result{before}.{more}")
