"""`extend=true`: adding to a sweep the points or trials that it lacks."""

import dataclasses
import filecmp
import logging
import os
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from pathlib import Path

from hydra.types import HydraContext
from msgspec.structs import replace
from omegaconf import DictConfig

from dist_runtime.compat.hydra_main import Task
from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Code, Group, Pickled, Plan, Replay, Sweep
from dist_runtime.sweep import overrides
from dist_runtime.sweep.new_sweep import NewSweep
from dist_runtime.sweep.plan import output_dirs, trials
from dist_runtime.sweep.plan.code_snapshot import Listing
from dist_runtime.sweep.plan.planner import PlannedRun, group_by_keys
from dist_runtime.sweep.plan.search_keys import Asked
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.submit import submitter
from dist_runtime.sweep.submit.submitter import Submitter
from dist_runtime.system.files import DamagedRecord
from dist_runtime.system.words import first_few

log = logging.getLogger(__name__)


def sweep_to_extend(record: SweepRecord, today: Sweep) -> Sweep:
    """The sweep in this folder. Raises UsageError unless today's command can add to it."""
    try:
        sweep = record.read_sweep()
    except FileNotFoundError:
        raise UsageError(
            f"hydra.launcher.extend=true, but there is no sweep in {record.sweep_dir}. Set hydra.sweep.dir "
            "to the folder of the one to add to, or leave extend out to begin one."
        ) from None
    except DamagedRecord as error:
        raise UsageError(str(error)) from None
    if not record.plan_file(0).exists():
        raise UsageError(
            f"The sweep in {record.sweep_dir} has no runs yet. If its command was killed, give that again."
        )
    for what, (then, now) in {
        "the folder": (sweep.folder, sweep.folder if record.is_home_of(sweep) else today.folder),
        "the working folder": (sweep.cwd, today.cwd),
        "the launcher": tuple("dist_local" if each.is_local else "dist_slurm" for each in (sweep, today)),
        "the app": (_app(sweep), _app(today)),
        "the config": (sweep.config_name, today.config_name),
        "the Python of": (os.path.dirname(sweep.executable), os.path.dirname(today.executable)),
    }.items():
        if then != now:
            raise UsageError(
                f"The sweep in {record.sweep_dir} was made with {what} {then}, and this command has {now}. "
                "Extend it as it was made, or begin a new sweep."
            )
    return sweep


class Extension(NewSweep):
    """Plans and submits only those runs that the sweep on record lacks.

    The next plan's number can be taken only once, so of two that extend a sweep at once, one plans again.

    Args:
        hydra_overrides: Those of today's command, which the new runs get in place of the sweep's.
    """

    def __init__(
        self,
        context: HydraContext,
        task: Task,
        config: DictConfig,
        submitter: Submitter,
        hydra_overrides: list[str],
    ) -> None:
        super().__init__(context, task, config, submitter)
        self._hydra_overrides = hydra_overrides
        self._planned: list[PlannedRun] = []
        self._handed_over: set[int] = set()  # the runs that have answered an earlier call of the sweeper

    def plan(self, points: Sequence[Sequence[str]], first_index: int) -> list[PlannedRun]:
        views = self._runs_so_far()
        if self._sweep_state.contents.search is not None:
            raise UsageError(
                "This sweep is a search. Extend it with hydra/sweeper=dist_search and a higher n_trials."
            )
        self._planned, self._new = [], []
        next_index = max((view.index for view in views), default=-1) + 1
        # A run that `resume --set` has changed still stands for the point at which it began.
        first_form = self._sweep_state.contents.first_form_of
        views = [
            dataclasses.replace(view, run=first_form(view)) if view.run.changes else view for view in views
        ]
        for point, view in zip(points, match(views, points, self._handed_over), strict=True):
            if view is None:
                self._new.append(planned := self.planner.plan(point, next_index + len(self._new)))
            else:
                planned = dataclasses.replace(self.planner.plan(point, view.index), run=view.run)
            self._planned.append(planned)
        log.info(
            "The sweep has %d of these points, and lacks %d", len(points) - len(self._new), len(self._new)
        )
        return self._planned

    def plan_trials(self, asked: Asked, first_index: int = 0) -> None:
        views = self._runs_so_far()
        super().plan_trials(trials.continued(asked, self._sweep_state.contents.search, views), len(views))

    def submit(self) -> bool:
        new = [
            dataclasses.replace(each, run=replace(each.run, hydra_overrides=self._hydra_overrides))
            for each in self._new
        ]
        if new and not self._add(group_by_keys(new, self._search)):
            return False
        self._handed_over |= {each.run.index for each in self._planned}
        return True

    def _add(self, groups: list[Group]) -> bool:
        last = self._sweep_state.contents.plans[max(self._sweep_state.contents.plans)]
        submitter.check(self._submitter.target, groups, Code([]), ask_scheduler=True)
        try:
            output_dirs.check_run_folders(self._sweep, groups, self._run_folders)
        except UsageError:
            if self._record.plan_file(last.number + 1).exists():  # its runs may be what is in those folders
                return False
            raise
        self._code = self._code or _todays_code(self._list_code(secrets.token_hex(6)), last.code, self._sweep)
        if is_ours := self._record.add_plan(Plan(last.number + 1, time.time(), self._code, groups)):
            self._submitter.submit(groups)
        return is_ours

    def _runs_so_far(self) -> list[RunState]:
        views = self._sweep_state.look(asking=False)
        if problems := self._sweep_state.contents.problems:
            raise UsageError(f"Nothing is added, since it could double a run: {min(problems.values())}")
        self._run_folders = {
            self._record.output_dir(self._sweep, view.run, view.first_job_id): view.index for view in views
        }
        return views


def match(
    views: list[RunState], points: Sequence[Sequence[str]], taken: Collection[int]
) -> list[RunState | None]:
    """For each list of overrides a run that has it, or None. Each run serves once, unless it is `taken`."""
    by_point: dict[object, deque[RunState]] = defaultdict(deque)
    for view in views:
        if view.index not in taken:
            by_point[overrides.point(view.run.overrides)].append(view)
    alike = (by_point[overrides.point(each)] for each in points)
    return [runs.popleft() if runs else None for runs in alike]


def _todays_code(listing: Listing, last: Code, sweep: Sweep) -> Code:
    """Today's code, which is copied if it is not as the sweep's last plan has it."""
    if isinstance(sweep.app, Pickled):
        log.warning("The task function itself was pickled and stays as it was; what it imports is today's")
    if not (last.copy and listing.code.copy):
        if last.commit != listing.code.commit:
            log.warning("The code has changed since the sweep's last runs. The new ones use today's")
        return listing.make()
    changed = [path for path in listing.sizes if not _is_same(path, Path(f"{last.copy}{path}"))]
    if not changed and len(listing.sizes) == last.files:
        return last
    names = first_few(map(os.path.relpath, changed), 5) or "files are gone"
    log.warning("The code has changed since the sweep's last runs (%s). The new ones use today's", names)
    return listing.make()


def _app(sweep: Sweep) -> str:
    return f"{sweep.app.target}:{sweep.app.function}" if isinstance(sweep.app, Replay) else sweep.task_name


def _is_same(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)
