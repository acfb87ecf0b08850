"""Where every run of a sweep stands: by its record, and by the scheduler for jobs that say nothing."""

import errno
import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from dist_runtime.record import metrics
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.search import Point
from dist_runtime.record.status import CANCELLED
from dist_runtime.scheduler import backends
from dist_runtime.scheduler.interface import Queued
from dist_runtime.search import space
from dist_runtime.sweep.status import by_job
from dist_runtime.sweep.status.contents import SweepContents
from dist_runtime.sweep.status.queues import Jobs
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system import disk, files


class SweepState:
    """Reads the state of all runs of a sweep.

    It reads again only what can have changed, so that watching stays cheap for any size.
    """

    def __init__(self, record: SweepRecord, *, is_local: bool) -> None:
        self.record, self.is_local = record, is_local
        self.scheduler = backends.make_scheduler(is_local=is_local)
        self.contents = SweepContents(record, self.scheduler)
        self.queue: dict[str, Queued] | None = None  # as last seen; None if the scheduler did not answer
        self._has_search = False
        self._points: dict[int, Point] = {}
        self._asked_about: set[str] = set()
        self._settled: dict[int, RunState] = {}
        self._attempts_when_asked: dict[int, int] = {}
        self._seen_alive: dict[str, float] = {}

    def jobs_of(self, views: Iterable[RunState]) -> Jobs:
        """The jobs that have these runs, or may get them."""
        jobs, queues = {}, set()
        for view in views:
            if view.queue is not None:
                queues.add(view.queue)
            elif view.job_id and view.batch and view.submission:
                jobs[view.job_id] = view.batch, view.submission
        return jobs | {job_id: job for queue in queues for job_id, job in queue.jobs.items()}

    def look(self, *, asking: bool = True, about_all: bool = False) -> list[RunState]:
        """The state of each run, by index. With `asking`, it asks the scheduler too.

        With `about_all`, `queue` also has the jobs of runs that have ended.
        """
        if self.contents.read():
            self._note_new_contents()
        started = set(self.record.numbers("runs"))
        views = [
            self._settled.get(index) or self._read(view, index in started)
            for index, view in self.contents.placed.items()
        ]
        queues = {view.queue for view in views if view.queue and (view.is_live or about_all)}
        for queue in queues:
            queue.read(self.contents.batches.values())
        if asking:
            jobs = self.jobs_of(view for view in views if view.is_live or about_all)
            self.queue, self._asked_about = self.scheduler.look(jobs) if jobs else {}, set(jobs)
            alive = (job_id for job_id, queued in (self.queue or {}).items() if not queued.is_over)
            self._seen_alive |= dict.fromkeys(alive, time.time())
            self._attempts_when_asked = {view.index: len(view.attempts) for view in views}
        for queue in queues:
            if asking and not any(map(self._may_be_alive, queue.jobs)):
                queue.read(self.contents.batches.values())  # the last may have named a successor as it ended
            queue.sort_out(self._may_be_alive, self._ended_at)
        disk_trouble = functools.cache(self._disk_trouble)  # it writes, so once for all runs that have failed
        views = [
            self._judge(view, asking, disk_trouble) if view.is_live else view
            for view in map(by_job.with_its_job, views)
        ]
        # A trial may have been claimed just as its search was halted.
        self._settled = {view.index: view for view in views if not (view.is_live or view.is_halted)}
        return views

    def _note_new_contents(self) -> None:
        self._has_search = self.contents.search is not None
        # A queue's new job takes up the runs that its other jobs have left.
        self._settled = {
            index: view
            for index, view in self._settled.items()
            if view.plan == self.contents.placed[index].plan
            and not (view.queue and view.state != "completed")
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
            reason = f"its record cannot be read just now: {error.strerror}"
            return replace(view, reason=reason, submission=None, is_unread=True)
        latest = metrics.read_latest(record.metrics_file)
        view = replace(view, status=status, metrics=latest, is_cancel_asked=is_cancelled)
        if status is not None and status.plan == view.plan and status.handed_back_by is not None:
            if view.batch is None or view.batch.number <= status.handed_back_by:
                view = replace(view, reason=status.reason, batch=None, submission=None, job_id=None)
        elif status is not None and (status.plan >= view.plan or status.has_completed(view.run)):
            view = replace(view, state=status.state, reason=status.reason, job_id=status.job_id)
        return (
            replace(view, state="cancelled", reason=CANCELLED)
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

    def _judge(self, view: RunState, is_fresh: bool, disk_trouble: Callable[[], str]) -> RunState:
        if view.job_id is None or view.submission is None or self.queue is None:
            return view
        queued = self.queue.get(view.job_id)
        if queued is not None and not queued.is_over:
            is_outdated = len(view.attempts) != self._attempts_when_asked.get(view.index)
            return view if is_outdated else by_job.waiting(view, queued)
        if view.queue and view.job_id not in self._asked_about:
            return view
        if self._may_be_outdated(view, queued):
            return replace(view, reason=f"job {view.job_id} has ended, and its record may not show yet")
        if not is_fresh:
            return view
        # Whatever a job that was over by then has written, we read now.
        again = by_job.with_its_job(self._read(self.contents.placed[view.index]))
        if not again.is_live or again.job_id != view.job_id or again.submission is None:
            return again
        ended = by_job.abandoned(again, queued, self.record.run(view.index).is_cancelled(view.plan))
        return replace(ended, reason=disk_trouble() + ended.reason) if ended.state == "failed" else ended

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
