"""The check's runs: ordinary jobs of a sweep in a temporary folder."""

import contextlib
import logging
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from dist_runtime.record import trace
from dist_runtime.record.plan import Group, ResumeCheck
from dist_runtime.scheduler.interface import Queued
from dist_runtime.sweep import cancel
from dist_runtime.sweep.plan.planner import PlannedRun
from dist_runtime.sweep.plan.validation import parse_settings
from dist_runtime.sweep.resume_check.verdict import Outcome
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.submit.submitter import Submitter
from dist_runtime.sweep.watch import watch
from dist_runtime.system import files

log = logging.getLogger(__name__)


class CheckRuns:
    """Runs one configuration again and again, each time in a new folder.

    Args:
        commit: Puts a plan on record and submits it.
    """

    def __init__(
        self, planned: PlannedRun, submitter: Submitter, commit: Callable[[list[Group]], None]
    ) -> None:
        self._planned, self._submitter, self._commit = planned, submitter, commit
        self._record = submitter.sweep_state.record
        self._steps, self._count = parse_settings(planned.keys).check_resume or 0, 0

    def run(self, restarts: list[int]) -> Outcome:
        """Run it with a restart after each of these steps, and wait for it."""
        index, folder, keys = self._count, self._record.sweep_dir, self._planned.keys
        self._count += 1
        how = f"with restarts after steps {', '.join(map(str, restarts))}" if restarts else "unbroken"
        log.info("check_resume: running up to %d steps %s", self._steps, how)
        check = ResumeCheck(self._steps, restarts)
        run = replace(self._planned.run, index=index, sweep_dir=str(folder), subdir=str(index), check=check)
        alone = {"submitit_folder": f"{folder}/.submitit/%j", "runs_at_once": 1, "runs_per_gpu": 1}
        self._commit([Group(keys | alone, [run])])
        (view,) = watch(self._submitter, {index})
        ranks = range(view.batch.layout.world_size if view.batch else 0)
        return Outcome(
            traces=[trace.read(self._record.run(index).trace_file(rank)) for rank in ranks],
            result=view.result,
            failure="" if view.state == "completed" else display.explain(view, in_full=False) or view.state,
        )


class Scratch:
    """A temporary sweep folder inside the user's. Make it before the sweeper writes to that."""

    def __init__(self, sweep_dir: Path) -> None:
        self.path = sweep_dir / f".check-{secrets.token_hex(4)}"
        self._new_folders = [folder for folder in self.path.parents if not folder.exists()]
        self._sweepers_file = sweep_dir / "multirun.yaml"
        self._older = self._sweepers_file.read_bytes() if self._sweepers_file.exists() else None

    def remove(self, sweep_state: SweepState) -> None:
        """End the check's jobs, and leave the user's folder as it was."""
        if live := cancel.cancel_runs(sweep_state, [view.index for view in sweep_state.look(asking=False)]):
            cancel.await_stops(sweep_state, live)
        # A job that is ending may still write its log.
        while any(not job.is_over for job in _jobs(sweep_state)) and not sweep_state.is_local:
            sweep_state.scheduler.pause()
        shutil.rmtree(self.path, ignore_errors=True)
        if self._older is None:
            self._sweepers_file.unlink(missing_ok=True)
        else:
            files.write_bytes(self._sweepers_file, self._older)
        for folder in self._new_folders:
            with contextlib.suppress(OSError):  # another sweep has come to use it
                folder.rmdir()


def _jobs(sweep_state: SweepState) -> list[Queued]:
    sweep_state.look(asking=sweep_state.scheduler.is_due(), about_all=True)
    return list((sweep_state.queue or {}).values())
