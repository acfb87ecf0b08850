"""Submitting a sweep's runs, in arrays that the site takes and as fast as it has room.

A batch is on record before its sbatch, and the answer after it. Whoever finds the first without the second
looks for the script in the queue, so a kill in between leaves neither an orphan nor a duplicate.
"""

import contextlib
import dataclasses
import logging
import os
import socket
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Author, Batch, Code, Group, Run, Submission, Sweep
from dist_runtime.scheduler import environment, exclusion
from dist_runtime.scheduler.interface import ArrayTooLong, AtLimit, Unreachable
from dist_runtime.sweep.plan import slots
from dist_runtime.sweep.plan.settings import Settings
from dist_runtime.sweep.plan.validation import host_text
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.events import MANY_RUNS
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.submit.targets import Prepared, Shape, Target, target_of
from dist_runtime.system import disk, files
from dist_runtime.system.words import count_of

log = logging.getLogger(__name__)

_PAUSES_S = (1, 2, 4, 8, 15)


def prepare(target: Target, group: Group, code: Code, jobs: int = 1) -> Prepared:
    """A group's first jobs as a batch that is never submitted. It refuses what the real one would."""
    settings = target.settings(group.keys)
    shape = target.shape(settings, group)
    draft = _draft(shape, group, group.runs[: jobs * shape.runs_per_job], 0, 0, code)
    return target.prepare(settings, draft, settings.array_parallelism)


def check(target: Target, groups: list[Group], code: Code, *, ask_scheduler: bool) -> None:
    """Raises UsageError for any group that could not be submitted, before anything is queued."""
    for prepared in [prepare(target, group, code) for group in groups]:
        if ask_scheduler:
            with contextlib.suppress(AtLimit, Unreachable):
                prepared.rehearse()


class Submitter:
    """Submits the runs that are on record and have no job, and remembers the limits that it has met."""

    def __init__(self, sweep_state: SweepState, sweep: Sweep) -> None:
        self.sweep_state, self.sweep, self._record = sweep_state, sweep, sweep_state.record
        os.environ.update(sweep.script_env)  # jobs inherit it, and `dist-sweep` has not run the script
        if sweep.slurm_env is not None:  # or later runs could get other GPUs, or bill another account
            environment.adopt_settings(sweep.slurm_env)
        self.target = target_of(sweep_state.record, sweep, sweep_state.scheduler)
        self._longest_array = self._room = sys.maxsize
        self._number = 0
        self._submitted: list[Submission] = []
        self.in_doubt: Prepared | None = None  # its sbatch may or may not have made a job
        self.held_by = ""  # why some runs are left

    def submit(self, groups: list[Group]) -> None:
        """Submit the runs of a new plan as far as the site has room, and log what was done."""
        for group in groups:
            summary = self.target.shape(self.target.settings(group.keys), group).summary
            log.info("Layout of %s: %s", count_of(len(group.runs), "run"), summary)
        before, indices = len(self._submitted), {run.index for group in groups for run in group.runs}
        self.feed(only=indices)
        if jobs := [submission.id for submission in self._submitted[before:]]:  # so the controller answers
            for warning in {prepare(self.target, group, Code([])).warning() for group in groups} - {""}:
                log.warning("%s", warning)
        views = [view for view in self.sweep_state.look(asking=False) if view.index in indices]
        if len(views) > MANY_RUNS or any(view.queue for view in views):
            log.info("Job ids: %s", ", ".join(jobs) or "none yet")
        if len(views) <= MANY_RUNS and not any(group.search for group in groups):
            for view in views:
                job = "queued" if view.queue else f"job {view.job_id}"
                job = job if view.job_id else "no job yet"
                log.info("\t#%d (%s) : %s", view.index, job, display.printable(" ".join(view.run.overrides)))
        if left := sum(view.is_live and view.job_id is None for view in views):
            log.warning("%d of the runs are held back by %s.", left, self.held_by)

    def feed(self, room: int = sys.maxsize, only: Collection[int] | None = None) -> None:
        """Submit the runs that have no job yet. `room` is a guess at how many more jobs the site takes."""
        next_number = max(self._record.numbers("batches"), default=-1) + 1  # first, so that a rival collides
        views = self.sweep_state.look(asking=False)
        left = [view for view in views if view.is_unsubmitted and (only is None or view.index in only)]
        if left and self.sweep_state.contents.problems:
            raise UsageError(
                "Nothing is submitted, since it could double a run: "
                f"{min(self.sweep_state.contents.problems.values())}"
            )
        if left and not self._record.is_home_of(self.sweep):
            raise UsageError(
                f"This sweep was made in {self.sweep.folder}, and its runs write there. Move it back."
            )
        self._number, self._room, self.held_by = next_number, room, ""
        group_of = self.sweep_state.contents.group_of
        groups: dict[int, list[RunState]] = defaultdict(list)
        for view in left:
            groups[id(group_of(view))].append(view)
        queued = Counter(id(group_of(view)) for view in views if left and view.is_live and view.job_id)
        try:
            if self.in_doubt is not None:
                with contextlib.suppress(ArrayTooLong):  # its runs come back as not submitted
                    self._conclude(self.in_doubt, self._insist)
            for key, members in groups.items():
                self._feed_group(members, queued[key])
        except AtLimit as limit:
            self.held_by = f"the site's limit {limit}"
        except Unreachable as error:
            self.held_by = f"a controller that does not answer ({error})"
        except FileExistsError:
            self.held_by = "another process, which is submitting them"
        except OSError as error:
            if not disk.is_trouble(error):
                raise
            self.held_by = f"a sweep folder that cannot be written ({error.strerror})"

    def _feed_group(self, views: list[RunState], queued: int) -> None:
        """Submit these runs of one group, of which `queued` others have a job already."""
        contents = self.sweep_state.contents
        group, plan = contents.group_of(views[0]), contents.plans[views[0].plan]
        settings = self._keeping_off_bad_nodes(group, plan.code)
        if settings.additional_parameters.get("array", True) is None:
            self._longest_array = 1
        runs, done, guess = [view.run for view in views], 0, self._room
        shape = self.target.shape(settings, group)
        queue = contents.place_of(views[0]) if slots.is_packed(group.keys) or group.search else None
        while done < len(runs):
            most_jobs = min(self._room, self._longest_array)
            some = runs[done : done + most_jobs * shape.runs_per_job]
            draft = replace(_draft(shape, group, some, self._number, plan.number, plan.code), queue=queue)
            draft = replace(draft, job_count=draft.job_count and min(draft.job_count, most_jobs))
            # The arrays that are in the queue together share it. Halving has found the room to a factor of 2.
            together = queued + min(len(runs), done + 2 * self._room * shape.runs_per_job)
            share = max(1, settings.array_parallelism * len(some) // together)
            try:
                self._submit(self.target.prepare(settings, draft, share))
                done += len(some)
                if done == 2 * guess * shape.runs_per_job and self._room == guess:  # it was too low
                    self._room = sys.maxsize
            except ArrayTooLong as limit:
                self._longest_array = limit.most if limit.most < draft.jobs else draft.jobs // 2
            except AtLimit:
                if draft.jobs == 1:
                    raise
                self._room = draft.jobs // 2

    def _keeping_off_bad_nodes(self, group: Group, code: Code) -> Settings:
        """The group's settings, with the nodes that other runs have found bad, if it can do without them."""
        settings = self.target.settings(group.keys)
        if bad := self._record.bad_nodes():
            nodes = exclusion.with_users_own(host_text(settings.exclude), bad)
            excluding = dataclasses.replace(settings, exclude=nodes)
            draft = _draft(self.target.shape(excluding, group), group, group.runs[:1], 0, 0, code)
            with contextlib.suppress(UsageError, AtLimit, Unreachable):
                self.target.prepare(excluding, draft, 1).rehearse()
                return excluding
        return settings

    def _submit(self, prepared: Prepared) -> None:
        files.write(self._record.batch_file(prepared.batch.number), prepared.batch, exclusive=True)
        try:
            self._conclude(prepared, lambda _: prepared.submit())
        except Unreachable as error:
            log.warning("sbatch failed, which may pass: %s", error)
            self._conclude(prepared, self._insist)
        self._number += 1

    def _conclude(self, prepared: Prepared, submit: Callable[[Prepared], Submission]) -> None:
        number, self.in_doubt = prepared.batch.number, prepared
        try:
            submission = submit(prepared)
        except (AtLimit, ArrayTooLong, UsageError):
            self.in_doubt = None
            for path in (self._record.script_file(number), self._record.batch_file(number)):
                path.unlink(missing_ok=True)
            raise
        self.in_doubt = None
        disk.insist(lambda: files.write(self._record.submission_file(number), submission))
        self._submitted.append(submission)

    def _insist(self, prepared: Prepared) -> Submission:
        """Submit again after a timeout. The job may exist, so each try first looks for it in the queue."""

        def again() -> Submission:
            script = self._record.script_file(prepared.batch.number)
            return self.sweep_state.scheduler.find(script, os.getuid()) or prepared.submit()

        for pause_s in _PAUSES_S:
            time.sleep(pause_s)
            with contextlib.suppress(Unreachable):
                return again()
        return again()


def _draft(shape: Shape, group: Group, runs: list[Run], number: int, plan: int, code: Code) -> Batch:
    """A batch of some of a group's runs."""
    author = Author(socket.gethostname(), os.getuid(), os.getpid(), time.time())
    batch = Batch(number, plan, author, code, shape.layout, shape.policy, shape.runs_per_job, runs)
    jobs = shape.jobs and max(batch.jobs, shape.jobs * len(runs) // len(group.runs))
    return replace(batch, slots=shape.slots, search=group.search, job_count=jobs)
