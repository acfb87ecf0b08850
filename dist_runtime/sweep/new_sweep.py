"""A new sweep's runs, from their overrides to the record and the queue."""

import logging
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from hydra.types import HydraContext
from omegaconf import DictConfig

from dist_runtime.compat import hydra_callbacks
from dist_runtime.compat.hydra_main import Task
from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Code, Group, Pickled, Plan
from dist_runtime.record.search import Search
from dist_runtime.sweep import detach
from dist_runtime.sweep.plan import app_capture, code_roots, code_snapshot, output_dirs, trials
from dist_runtime.sweep.plan.planner import PlannedRun, Planner, group_by_keys
from dist_runtime.sweep.plan.search_keys import Asked
from dist_runtime.sweep.submit import dry_run, submitter
from dist_runtime.sweep.submit.submitter import Submitter
from dist_runtime.system import files

log = logging.getLogger(__name__)


class NewSweep:
    """Plans the runs that a sweeper asks for, and submits them. The first of them make the record.

    Args:
        older_id: That of a sweep in the same folder which has left nothing, and may be set aside.
    """

    def __init__(
        self,
        context: HydraContext,
        task: Task,
        config: DictConfig,
        submitter: Submitter,
        older_id: str | None = None,
    ) -> None:
        self.planner = Planner(context.config_loader, config)
        self._task, self._hydra, self._callbacks = task, config.hydra, context.callbacks
        self._submitter, self._sweep, self._older_id = submitter, submitter.sweep, older_id
        self._sweep_state, self._record = submitter.sweep_state, submitter.sweep_state.record
        self._run_folders: dict[Path, int] = {}
        self._code: Code | None = None
        self._search: Search | None = None
        self._new: list[PlannedRun] = []  # planned, and not yet submitted

    def plan(self, points: Sequence[Sequence[str]], first_index: int) -> list[PlannedRun]:
        """A run for each list of overrides."""
        if self._code is not None:  # another command may have extended the sweep since the last call
            first_index = max(
                [first_index, *(view.index + 1 for view in self._sweep_state.look(asking=False))]
            )
        self._new = [self.planner.plan(each, index) for index, each in enumerate(points, start=first_index)]
        return self._new

    def plan_trials(self, asked: Asked, first_index: int = 0) -> None:
        """Plan a search's trials from this number on."""
        self._search, indices = asked.search, range(first_index, asked.n_trials)
        has = f", of which it has {first_index}" if first_index else ""
        log.info(
            "Search: %d trials by %s with seed %d%s",
            asked.n_trials,
            asked.search.sampler,
            asked.search.seed,
            has,
        )
        self._new = trials.plan_trials(self.planner, asked, indices) if indices else []

    def submit(self) -> bool:
        """Submit what has been planned. False if it must be planned again, and nothing is submitted."""
        groups = group_by_keys(self._new, self._search)
        self._run_folders = output_dirs.check_run_folders(self._sweep, groups, self._run_folders)
        return self._commit(groups, self._sweep_state.contents.next_plan)

    def rehearse(self) -> None:
        """Show and check what has been planned."""
        groups = group_by_keys(self._new, self._search)
        folders = output_dirs.check_run_folders(self._sweep, groups, self._run_folders)
        listing = self._list_code(self._sweep.id)
        print(f"Code: {listing.summary}")
        dry_run.rehearse(self.planner, self._submitter.target, groups, listing.code, folders)

    def commit(self, groups: list[Group]) -> None:
        """Submit runs into a record that no other process adds to."""
        self._commit(groups, max(self._record.numbers("plans"), default=-1) + 1)

    def _commit(self, groups: list[Group], number: int) -> bool:
        """Check everything, then write the plan, then submit. False if another has taken its number."""
        submitter.check(self._submitter.target, groups, Code([]), ask_scheduler=len(groups) > 1)
        try:
            code = self._code or self._create_record()
            if is_ours := self._record.add_plan(Plan(number, time.time(), code, groups)):
                self._submitter.submit(groups)
            return is_ours
        except BaseException as error:
            is_refusal = isinstance(error, UsageError)
            if self._code and not self._record.numbers("batches" if is_refusal else "plans"):
                shutil.rmtree(self._record.path)  # nothing can go on, so the next try may have the folder
            elif self._code and is_refusal:
                log.warning("%s", detach.farewell(self._sweep_state))
            raise

    def _list_code(self, name: str) -> code_snapshot.Listing:
        copy = self._record.code_dir(name) if self._hydra.launcher.snapshot else None
        return code_snapshot.list_code(
            code_roots.find_code(self._sweep, self._hydra.runtime.config_sources),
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
        if self._hydra.launcher.check_resume is None:
            log.info("Sweep output dir : %s", self._hydra.sweep.dir)
        log.info("Code: %s", listing.summary)
        if self._sweep.is_local and not self._hydra.launcher.wait:
            log.info("dist_local runs in this process, so it ignores wait=false")
        return listing.code
