"""One sweep, over all the calls that its sweeper makes."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.utils import JobReturn, JobRuntime, filter_overrides
from omegaconf import DictConfig

from dist_runtime.errors import Refusal
from dist_runtime.rank.app import Task
from dist_runtime.record import files, folder
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import FORMAT, Pickled, Sweep
from dist_runtime.record.status import RunStatus
from dist_runtime.sweep import capture, folders, planning, returns
from dist_runtime.sweep.planning import PlannedRun
from dist_runtime.sweep.targets import Prepared, Target
from dist_runtime.sweep.watch import watch

log = logging.getLogger(__name__)


class SweepLauncher:
    def __init__(self, target: Target, loader: ConfigLoader, task: Task, config: DictConfig) -> None:
        self._target, self._loader, self._task, self._config = target, loader, task, config
        self._record = SweepRecord(Path(os.path.abspath(str(config.hydra.sweep.dir))))
        self._sweep = Sweep(
            format=FORMAT,
            id=secrets.token_hex(6),
            created=time.time(),
            fingerprint=capture.fingerprint(task, config),
            app=capture.capture_app(task),
            python_flags=capture.python_flags(),
            cwd=os.getcwd(),
            task_name=JobRuntime.instance().get("name"),
            config_name=config.hydra.job.config_name,
            search_path=[(entry.provider, entry.path) for entry in loader.get_search_path().get_path()],
        )
        self._older_id = folders.replaceable_sweep(self._record)
        self._run_folders: dict[Path, int] = {}

    def launch(self, job_overrides: Sequence[Sequence[str]], first_index: int) -> list[JobReturn]:
        planned = {
            index: planning.plan_run(self._loader, self._config, overrides, index)
            for index, overrides in enumerate(job_overrides, start=first_index)
        }
        if not planned:
            return []
        job_ids = self._commit(list(planned.values()))
        for index, overrides in enumerate(job_overrides, start=first_index):
            log.info("\t#%d (job %s) : %s", index, job_ids[index], " ".join(filter_overrides(overrides)))
        ended: dict[int, JobReturn] = {}
        try:
            for index, status in watch(self._record, self._target.scheduler, job_ids):
                self._announce(planned[index], status)
                ended[index] = returns.job_return(self._record, self._sweep, planned[index], status)
        except KeyboardInterrupt:
            self._target.on_walking_away([job_ids[index] for index in planned if index not in ended])
            raise
        return [ended[index] for index in planned]

    def _commit(self, planned: list[PlannedRun]) -> dict[int, str]:
        """Check everything, then write the record, then submit."""
        batches = [
            self._target.prepare(self._record, group[0].settings, [each.run for each in group])
            for group in planning.group_by_settings(planned)
        ]
        is_first = not self._run_folders
        run_folders = folders.check_run_folders(
            self._sweep, [each.run for each in planned], self._run_folders
        )
        if is_first:
            self._create_record()
        self._run_folders = run_folders
        job_ids: dict[int, str] = {}
        try:
            for prepared in batches:
                job_ids |= self._submit(prepared)
        except Refusal:
            if job_ids:
                self._target.on_walking_away(list(job_ids.values()))
            elif is_first:  # nothing is queued, so the corrected command may have the same folder
                shutil.rmtree(self._record.path)
            raise
        return job_ids

    def _create_record(self) -> None:
        pickled = capture.pickle_task(self._task) if isinstance(self._sweep.app, Pickled) else None
        folders.claim_folder(self._record, self._older_id)
        if "mode" in self._config.hydra.sweep:
            self._record.sweep_dir.chmod(int(str(self._config.hydra.sweep.mode), 8))
        if pickled is not None:
            files.write_bytes(self._record.function_file, pickled)
        files.write(self._record.sweep_file, self._sweep)
        log.info("Sweep output dir : %s", self._config.hydra.sweep.dir)

    def _submit(self, prepared: Prepared) -> dict[int, str]:
        batch = prepared.batch
        files.write(self._record.batch_file(batch.number), batch)
        log.info("Layout of %d run%s: %s", len(batch.runs), "s" * (len(batch.runs) > 1), prepared.summary)
        return {run.index: job_id for run, job_id in zip(batch.runs, prepared.submit(), strict=True)}

    def _announce(self, planned: PlannedRun, status: RunStatus) -> None:
        index = planned.run.index
        if status.state == "completed":
            fallout = status.attempts[-1].fallout
            log.info("Run #%d completed%s", index, f" ({fallout})" if fallout else "")
            return
        output_dir = folder.output_dir(self._sweep, planned.run, status.first_job_id)
        where = f"\nIts output is in {output_dir}" if output_dir.exists() else ""
        log.error("Run #%d %s: %s%s", index, status.state, returns.explain(status, in_full=True), where)
