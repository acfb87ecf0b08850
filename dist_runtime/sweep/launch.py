"""One sweep, over all the calls that its sweeper makes."""

import logging
import os
import secrets
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobRuntime
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from dist_runtime.compat import cpython, guards, hydra_sweeps, internals
from dist_runtime.compat.hydra_main import Task
from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT, Replay, Sweep
from dist_runtime.scheduler import environment
from dist_runtime.search import space
from dist_runtime.sweep import detach, extend, returns, sweepers
from dist_runtime.sweep.new_sweep import NewSweep
from dist_runtime.sweep.plan import (
    app_capture,
    output_dirs,
    presets,
    search_keys,
)
from dist_runtime.sweep.plan.planner import PlannedRun, script_env
from dist_runtime.sweep.resume_check import verdict
from dist_runtime.sweep.resume_check.runs import CheckRuns, Scratch
from dist_runtime.sweep.status import best, display
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.submit.submitter import Submitter
from dist_runtime.sweep.watch import watch

log = logging.getLogger(__name__)


class SweepLauncher:
    """Plans, submits and awaits the runs that a sweeper hands to the launcher plugin."""

    def __init__(self, context: HydraContext, task: Task, config: DictConfig, *, is_local: bool) -> None:
        guards.check(*internals.HYDRA)  # here, so that no job waits in the queue only to find that out
        hydra_sweeps.speed_up_validation()
        self._config, self._hydra, self._callbacks = config, config.hydra, context.callbacks
        presets.complete(config)
        loader, launcher = context.config_loader, config.hydra.launcher
        self._loader = loader
        asked = SweepRecord(Path(os.path.abspath(str(config.hydra.sweep.dir))))
        is_check = launcher.check_resume is not None and not launcher.dry_run
        self._scratch = Scratch(asked.sweep_dir) if is_check else None
        self._record = SweepRecord(self._scratch.path) if self._scratch else asked
        today, extends = (
            _describe(self._record, loader, task, config, is_local),
            launcher.extend and not is_check,
        )
        self._sweep = extend.sweep_to_extend(self._record, today) if extends else today
        self._waits = launcher.wait or is_local or is_check
        if not self._waits and sweepers.needs_results(config.hydra.sweeper):
            raise UsageError(
                "hydra.launcher.wait=false cannot work with this sweeper, which needs results to choose the "
                "next runs. Use hydra/sweeper=dist_search, or start the command in tmux or as a small job."
            )
        older_id = None if launcher.extend else output_dirs.replaceable_sweep(asked)
        for warning in filter(None, [presets.why_ignored(loader, config), *presets.beaten_overrides(config)]):
            log.warning("%s", warning)
        self._sweep_state = SweepState(self._record, is_local=is_local)
        self._submitter = Submitter(self._sweep_state, self._sweep)
        self._runs = (
            extend.Extension(context, task, config, self._submitter, today.hydra_overrides)
            if extends
            else NewSweep(context, task, config, self._submitter, None if is_check else older_id)
        )
        self._is_first_call = True

    def launch(self, job_overrides: Sequence[Sequence[str]], first_index: int) -> list[JobReturn]:
        """Handle one call of the sweeper. Returns one result for each run, in order."""
        if not job_overrides:
            return []
        if self._scratch is not None:
            self._check_resume(job_overrides[0], self._scratch)
        planned, sweeper = self._runs.plan(job_overrides, first_index), self._hydra.sweeper
        if self._hydra.launcher.dry_run:
            self._runs.rehearse()
            if sweepers.needs_results(sweeper):
                sys.exit(0)
            return [returns.RunReturn(self._runs.planner, self._sweep, each, "none") for each in planned]
        with detach.quietly(self._sweep_state, sweepers.cost_of_leaving(sweeper)):
            while not self._runs.submit():
                planned = self._runs.plan(job_overrides, first_index)
            if self._is_first_call and sweepers.cost_of_leaving(sweeper):
                # An extension's runs may be among the earlier ones.
                runs = None if self._hydra.launcher.extend else sweepers.count_runs(self._hydra, self._loader)
                sweepers.note_its_end(self._record, runs, self._callbacks)
            self._is_first_call = False
            views = {view.index: view for view in self._wait_for({each.run.index for each in planned})}
        return [self._return_of(each, views[each.run.index]) for each in planned]

    def search(self, arguments: Sequence[str]) -> None:
        """Submit the whole of a search, given the command's overrides, and wait for it."""
        keys: Any = OmegaConf.to_container(self._hydra.sweeper, resolve=True)
        asked = search_keys.parse_search(keys, arguments, self._hydra.launcher.runs_at_once)
        if self._scratch is not None:
            self._check_resume([*space.by_number(asked.search, 0).overrides, *asked.fixed], self._scratch)
        self._runs.plan_trials(asked)
        if self._hydra.launcher.dry_run:
            self._runs.rehearse()
            return
        with detach.quietly(self._sweep_state):
            while not self._runs.submit():
                self._runs.plan_trials(asked)
            OmegaConf.save(self._config, self._record.sweep_dir / "multirun.yaml")  # as other sweepers do
            views = self._wait_for(None)
        if self._waits and not any(view.state == "completed" for view in views):
            raise UsageError(f"No trial has completed. Trial 0: {display.explain(views[0], in_full=False)}")
        if self._waits and best.has_only_nan(asked.search, views):
            raise UsageError("The search has found no value but NaN. Check the app, or narrow the space.")

    def _return_of(self, planned: PlannedRun, view: RunState) -> JobReturn:
        returned = returns.RunReturn(self._runs.planner, self._sweep, planned, view.first_job_id)
        if self._waits:
            is_hydra_main = isinstance(self._sweep.app, Replay)
            is_only_printed = is_hydra_main and sweepers.only_prints_failures(self._hydra.sweeper)
            outcome = returns.outcome(self._record, view, is_only_printed=is_only_printed)
            returned.status, returned.return_value = outcome
        return returned

    def _check_resume(self, overrides: Sequence[str], scratch: Scratch) -> NoReturn:
        with detach.exiting_on_signals(lambda: log.warning("check_resume was stopped")):
            try:
                runs = CheckRuns(self._runs.planner.plan(overrides, 0), self._submitter, self._runs.commit)
                found = verdict.judge(runs.run)
            finally:
                scratch.remove(self._sweep_state)
        print(display.printable(found.text), flush=True)
        sys.exit(0 if found.is_exact else 1)

    def _wait_for(self, indices: set[int] | None) -> list[RunState]:
        """Those runs, or all, once they have ended. Without `wait`, all as they are now."""
        if not self._waits:
            log.info("%s", detach.farewell(self._sweep_state))
            return self._sweep_state.look(asking=False)
        if not (self._sweep.is_local or sweepers.cost_of_leaving(self._hydra.sweeper)):
            log.info(
                "You can leave with Ctrl-C, and come back with:%s",
                detach.next_commands(self._sweep_state, "wait"),
            )
        views = watch(self._submitter, indices)
        if failed := sum(view.state != "completed" for view in views):
            if any(view.state == "failed" for view in views):
                log.info(
                    "To see why, and to try those again (add --new-code once you have mended the app):%s",
                    detach.next_commands(self._sweep_state, "logs", "resume --failed"),
                )
            else:
                log.info("To go on with the rest:%s", detach.next_commands(self._sweep_state, "resume"))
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
        slurm_env=environment.users_settings(),
    )
