"""One sweep, over all the calls that its sweeper makes."""

import dataclasses
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobRuntime
from hydra.types import HydraContext
from msgspec.structs import replace
from omegaconf import DictConfig, OmegaConf

from dist_runtime.compat import cpython, guards, hydra_callbacks, internals
from dist_runtime.compat.hydra_main import Task
from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT, Code, Group, Pickled, Plan, Sweep
from dist_runtime.sweep import detach, extend, returns, sweepers
from dist_runtime.sweep.plan import app_capture, code_files, code_snapshot, output_dirs, presets
from dist_runtime.sweep.plan.planner import PlannedRun, Planner, group_by_keys, script_env
from dist_runtime.sweep.resume_check import verdict
from dist_runtime.sweep.resume_check.runs import CheckRuns, Scratch
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.submit import dry_run, submitter
from dist_runtime.sweep.submit.submitter import Submitter
from dist_runtime.sweep.watch import watch
from dist_runtime.system import files

log = logging.getLogger(__name__)


class SweepLauncher:
    """Plans, submits and awaits the runs that a sweeper hands to the launcher plugin."""

    def __init__(self, context: HydraContext, task: Task, config: DictConfig, *, is_local: bool) -> None:
        guards.check(*internals.HYDRA)  # here, so that no job waits in the queue only to find that out
        self._task, self._hydra, self._callbacks = task, config.hydra, context.callbacks
        presets.complete(config)
        loader, launcher = context.config_loader, config.hydra.launcher
        asked = SweepRecord(Path(os.path.abspath(str(config.hydra.sweep.dir))))
        is_check = launcher.check_resume is not None and not launcher.dry_run
        self._scratch = Scratch(asked.sweep_dir) if is_check else None
        self._record = SweepRecord(self._scratch.path) if self._scratch else asked
        self._sweep = _describe(self._record, loader, task, config, is_local)
        self._todays_overrides: list[str] | None = None  # for Hydra, if they are not the sweep's own
        self._extends = bool(launcher.extend) and not is_check
        if self._extends:
            today, self._sweep = self._sweep, extend.sweep_to_extend(self._record, self._sweep)
            self._todays_overrides = today.hydra_overrides
        self._waits = launcher.wait or is_local or is_check
        if not self._waits and sweepers.needs_results(config.hydra.sweeper):
            raise UsageError(
                "hydra.launcher.wait=false cannot work with this sweeper, which needs results to choose the "
                "next runs. Leave wait=true, and start the command in tmux or as a small job."
            )
        older_id = None if launcher.extend else output_dirs.replaceable_sweep(asked)
        self._older_id = None if is_check else older_id
        if warning := presets.why_ignored(loader, config):
            log.warning("%s", warning)
        self._planner = Planner(loader, config)
        self._sweep_state = SweepState(self._record, is_local=is_local)
        self._submitter = Submitter(self._sweep_state, self._sweep)
        self._run_folders: dict[Path, int] = {}
        self._code: Code | None = None
        self._handed_over: set[int] = set()  # the runs that have answered the sweeper

    def launch(self, job_overrides: Sequence[Sequence[str]], first_index: int) -> list[JobReturn]:
        """Handle one call of the sweeper. Returns one result for each run, in order."""
        if self._scratch is not None and job_overrides:
            self._check_resume(job_overrides[0], self._scratch)
        if not job_overrides:
            return []
        planned, new = self._plan(job_overrides, first_index)
        if self._hydra.launcher.dry_run:
            self._rehearse(new)
            return [returns.RunReturn(self._planner, self._sweep, each, "none") for each in planned]
        with detach.quietly(self._sweep_state, sweepers.cost_of_leaving(self._hydra.sweeper)):
            while not self._submit(new):  # another process has extended the sweep meanwhile
                planned, new = self._plan(job_overrides, first_index)
            indices = {each.run.index for each in planned}
            self._handed_over |= indices
            if not self._waits:
                log.info("%s", detach.farewell(self._sweep_state))
            views = self._wait_for(indices) if self._waits else self._sweep_state.look(asking=False)
        by_index = {view.index: view for view in views}
        return [self._return_of(each, by_index[each.run.index]) for each in planned]

    def _plan(
        self, points: Sequence[Sequence[str]], first_index: int
    ) -> tuple[list[PlannedRun], list[PlannedRun]]:
        """A run for each point, and those of them that are new."""
        if not self._extends:
            planned = [
                self._planner.plan(each, index) for index, each in enumerate(points, start=first_index)
            ]
            return planned, planned
        views = self._sweep_state.look(asking=False)
        if self._sweep_state.problems:
            raise UsageError(
                f"Nothing is added, since it could double a run: {min(self._sweep_state.problems.values())}"
            )
        self._run_folders = {
            self._record.output_dir(self._sweep, view.run, view.first_job_id): view.index for view in views
        }
        new: list[PlannedRun] = []
        planned, next_index = [], max((view.index for view in views), default=-1) + 1
        for point, view in zip(points, extend.match(views, points, self._handed_over), strict=True):
            each = self._planner.plan(point, view.index if view else next_index + len(new))
            run = view.run if view else replace(each.run, hydra_overrides=self._todays_overrides)
            planned.append(dataclasses.replace(each, run=run))
            new += [] if view else planned[-1:]
        log.info("The sweep has %d of these points, and lacks %d", len(planned) - len(new), len(new))
        return planned, new

    def _submit(self, new: list[PlannedRun]) -> bool:
        """False if the runs' numbers may have been taken, and nothing is submitted."""
        groups = group_by_keys(new)
        if not self._extends:
            self._run_folders = output_dirs.check_run_folders(self._sweep, groups, self._run_folders)
            self._commit(groups)
            return True
        if not groups:
            return True
        last = max(self._sweep_state.plans)
        submitter.check(self._submitter.target, groups, Code([]), ask_scheduler=True)
        self._code = self._code or extend.code_for_new_runs(
            self._list_code(secrets.token_hex(6)), self._sweep_state.plans[last].code, self._sweep
        )
        try:
            output_dirs.check_run_folders(self._sweep, groups, self._run_folders)
        except UsageError:
            if not self._record.plan_file(last + 1).exists():  # else its runs may be what is in those folders
                raise
        if is_ours := self._record.add_plan(Plan(last + 1, time.time(), self._code, groups)):
            self._submitter.submit(groups)
        return is_ours

    def _return_of(self, planned: PlannedRun, view: RunState) -> JobReturn:
        returned = returns.RunReturn(self._planner, self._sweep, planned, view.first_job_id)
        if self._waits:
            returned.status, returned.return_value = returns.outcome(self._record, view)
        return returned

    def _check_resume(self, overrides: Sequence[str], scratch: Scratch) -> NoReturn:
        with detach.exiting_on_signals(lambda: log.warning("check_resume was stopped")):
            try:
                runs = CheckRuns(self._planner.plan(overrides, 0), self._submitter, self._commit)
                found = verdict.judge(runs.run)
            finally:
                scratch.remove(self._sweep_state)
        print(display.printable(found.text), flush=True)
        sys.exit(0 if found.is_exact else 1)

    def _rehearse(self, new: list[PlannedRun]) -> None:
        groups = group_by_keys(new)
        folders = output_dirs.check_run_folders(self._sweep, groups, self._run_folders)
        listing = self._list_code(self._sweep.id)
        print(f"Code: {listing.summary}")
        dry_run.rehearse(self._planner, self._submitter.target, groups, listing.code, folders)
        if sweepers.needs_results(self._hydra.sweeper):
            sys.exit(0)

    def _commit(self, groups: list[Group]) -> list[RunState]:
        """Check everything, then write the record, then submit."""
        submitter.check(self._submitter.target, groups, Code([]), ask_scheduler=len(groups) > 1)
        try:
            code = self._code or self._create_record()
            number = max(self._record.numbers("plans"), default=-1) + 1
            while not self._record.add_plan(Plan(number, time.time(), code, groups)):
                number += 1  # `resume` has just written one
            return self._submitter.submit(groups)
        except UsageError:
            if self._record.numbers("batches") and self._code:
                log.warning("%s", detach.farewell(self._sweep_state))
            elif self._code:  # nothing is queued, so the corrected command may have the same folder
                shutil.rmtree(self._record.path)
            raise

    def _list_code(self, name: str) -> code_snapshot.Listing:
        copy = self._record.code_dir(name) if self._hydra.launcher.snapshot else None
        return code_snapshot.list_code(
            code_files.find_code(self._sweep, self._hydra.runtime.config_sources),
            self._record.sweep_dir,
            copy,
        )

    def _create_record(self) -> Code:
        pickled = app_capture.pickle_task(self._task) if isinstance(self._sweep.app, Pickled) else None
        listing = self._list_code(self._sweep.id)
        output_dirs.claim_folder(self._record, self._older_id)
        self._code = listing.code
        if "mode" in self._hydra.sweep:
            self._record.sweep_dir.chmod(int(str(self._hydra.sweep.mode), 8))
        listing.make()
        if pickled is not None:
            files.write_bytes(self._record.function_file, pickled)
        if captured := hydra_callbacks.capture(self._callbacks):
            files.write_bytes(self._record.callbacks_file, captured, mode=0o600)
        files.write(self._record.sweep_file, self._sweep)
        if self._scratch is None:
            log.info("Sweep output dir : %s", self._hydra.sweep.dir)
        log.info("Code: %s", listing.summary)
        if self._sweep.is_local and not self._hydra.launcher.wait:
            log.info("dist_local runs in this process, so it ignores wait=false")
        return listing.code

    def _wait_for(self, indices: set[int]) -> list[RunState]:
        if not (self._sweep.is_local or sweepers.cost_of_leaving(self._hydra.sweeper)):
            log.info(
                "You can leave with Ctrl-C, and come back with:%s",
                detach.next_commands(self._sweep_state, "wait"),
            )
        views = watch(self._submitter, indices)
        if failed := sum(view.state != "completed" for view in views):
            has_failed = any(view.state == "failed" for view in views)
            log.info(
                "To see why, and to try those again (add --new-code once you have mended the app):%s",
                detach.next_commands(
                    self._sweep_state, "logs", "resume --failed" if has_failed else "resume"
                ),
            )
            if warning := sweepers.why_it_stops(self._hydra.sweeper, failed, len(views)):
                log.warning("%s", warning)
        return views


def _describe(
    record: SweepRecord, loader: ConfigLoader, task: Task, config: DictConfig, is_local: bool
) -> Sweep:
    return Sweep(
        format=FORMAT,
        id=secrets.token_hex(6),
        created=time.time(),
        folder=str(record.sweep_dir),
        is_local=is_local,
        executable=sys.executable,
        fingerprint=app_capture.fingerprint(task, config),
        app=app_capture.capture_app(task),
        python_flags=cpython.interpreter_flags(),
        cwd=os.getcwd(),
        task_name=JobRuntime.instance().get("name"),
        config_name=config.hydra.job.config_name,
        search_path=[(entry.provider, entry.path) for entry in loader.get_search_path().get_path()],
        hydra_overrides=list(map(str, OmegaConf.to_container(config.hydra.overrides.hydra) or [])),
        script_env=script_env(),
    )
