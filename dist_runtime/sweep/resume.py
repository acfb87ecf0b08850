"""`dist-sweep resume`: a new plan for runs that failed or were cancelled, in their own folders."""

import contextlib
import dataclasses
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace
from omegaconf import OmegaConf

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import FORMAT, Code, Group, Pickled, Plan, Sweep
from dist_runtime.record.status import RunStatus
from dist_runtime.search.trials import Trials
from dist_runtime.sweep import changes, overrides
from dist_runtime.sweep.plan import code_snapshot, sbatch_options, validation
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.sweep.submit.submitter import Submitter, check
from dist_runtime.system import files

log = logging.getLogger(__name__)

_FOR_THE_WHOLE_SWEEP = {
    "wait": "--wait",
    "dry_run": "status",
    "extend": "the app's own command",
    "snapshot": "--new-code",
    "check_resume": "the app's own command",
}


@dataclass(frozen=True)
class Request:
    """What is to be different for the runs that are resumed."""

    keys: Sequence[str] = ()  # the launcher's
    changes: Sequence[str] = ()  # to the app's overrides
    new_code: bool = False

    @property
    def changes_anything(self) -> bool:
        return bool(self.keys or self.changes or self.new_code)


def is_launcher_key(key: str) -> bool:
    """Whether KEY=VALUE changes the launcher, and does not choose runs."""
    return key.startswith("hydra.launcher.") or validation.why_unknown(key.partition(".")[0]) is None


def replan(submitter: Submitter, views: list[RunState], request: Request) -> list[Group]:
    """Put those of the runs that may be resumed on record as not submitted, and return them.

    The sweep's state must have been read just now, with all of its jobs.
    """
    sweep_state, sweep, new_code = submitter.sweep_state, submitter.sweep, request.new_code
    _refuse_unless_safe(sweep_state, sweep)
    chosen = [view for view in views if _may_resume(sweep_state, view, also_completed=bool(request.changes))]
    # Those that stay in their own plan can be claimed by only one job, whoever else is submitting them now.
    as_planned = [view for view in chosen if view.is_unsubmitted and not request.changes_anything]
    moved = [view for view in chosen if not view.is_unsubmitted or request.changes_anything]
    first_number, changed = max(sweep_state.contents.plans, default=-1) + 1, _parse(request.keys)
    if request.changes:
        moved = [_with_changes(sweep_state, sweep, view, request.changes, first_number) for view in moved]
    drafts = [
        (code, _join_trials(_regroup(sweep_state, its_runs, changed)))
        for code, its_runs in _by_code(sweep_state, moved, new_code)
    ]
    for code, groups in drafts:
        if not new_code:
            code_snapshot.check_whole(code)
        check(submitter.target, groups, code, ask_scheduler=True)
    if moved:
        sweep_state.record.clear_bad_nodes(sweep_state.record.bad_nodes())  # they may have been mended
    for view in moved:
        _leave_old_plan(sweep_state, view)
    for number, (code, groups) in enumerate(drafts, start=first_number):
        used = _todays(sweep_state, sweep, code) if new_code else code
        if not sweep_state.record.add_plan(Plan(number, time.time(), used, groups)):
            raise UsageError(
                "Another process is submitting runs of this sweep. Look at `status`, and try again."
            )
    if request.changes and (search := sweep_state.contents.search):
        with contextlib.suppress(OSError):  # the next trial to complete writes it too
            Trials(sweep_state.record, search).write_results()  # the best may be among those that go on
    return [*_regroup(sweep_state, as_planned, {}), *(group for _, groups in drafts for group in groups)]


def _with_changes(
    sweep_state: SweepState, sweep: Sweep, view: RunState, texts: Sequence[str], plan: int
) -> RunState:
    search = sweep_state.contents.search
    searched = set(search.names if search else ())
    if keys := searched & set(map(overrides.key_of, texts)):
        raise UsageError(
            f"--set cannot change {min(keys)}, since the search would credit the result to the trial's "
            "point. To go on with another value, give the trial's folder to a new run as start_from."
        )
    run = changes.changed(view.run, texts, sweep_state.record.output_dir(sweep, view.run, view.first_job_id))
    if view.state == "completed" and not any(each.can_resume for each in view.attempts):
        log.warning("Run #%d has no Checkpointer, so it begins again unless it resumes by itself", view.index)
    has_completed = run.has_completed_before or view.state == "completed"
    return dataclasses.replace(view, run=replace(run, changed_in=plan, has_completed_before=has_completed))


def _refuse_unless_safe(sweep_state: SweepState, sweep: Sweep) -> None:
    if not sweep_state.record.is_home_of(sweep):
        raise UsageError(
            f"This sweep was made in {sweep.folder}, and its runs write there. Move it back to resume it."
        )
    if sweep_state.queue is None or sweep_state.contents.problems:
        why = min(sweep_state.contents.problems.values(), default=_why_unseen(sweep_state))
        raise UsageError(f"Nothing is resumed, since it could double a live run: {why}")


def _by_code(
    sweep_state: SweepState, views: list[RunState], new_code: bool
) -> list[tuple[Code, list[RunState]]]:
    """Divide the runs by their copy of the code, since a plan has only one."""
    found: dict[str | None, tuple[Code, list[RunState]]] = {}
    for view in views:
        code = sweep_state.contents.plans[view.plan].code
        found.setdefault(None if new_code else code.copy, (code, []))[1].append(view)
    return list(found.values())


def _regroup(sweep_state: SweepState, views: list[RunState], changed: dict[str, Any]) -> list[Group]:
    """The runs in the groups that they had, with these changes to the launcher keys."""
    groups: dict[int, Group] = {}
    for view in views:
        old = sweep_state.contents.group_of(view)
        if id(old) not in groups:
            groups[id(old)] = Group(sbatch_options.with_changes(old.keys, changed), [], old.search)
        groups[id(old)].runs.append(view.run)
    return list(groups.values())


def _join_trials(groups: list[Group]) -> list[Group]:
    """Put a search's trials and its extensions' into one queue, since each would run `n_jobs` at once.

    The last extension's `n_jobs` holds. Trials that need different jobs stay apart.
    """
    if not any(group.search for group in groups):
        return groups
    alike: dict[bytes, list[Group]] = defaultdict(list)
    for group in groups:
        job_keys = {key: value for key, value in group.keys.items() if key not in _FOR_THE_WHOLE_SWEEP}
        alike[files.encode([job_keys, group.runs[0].startup_env])].append(group)
    return [replace(some[-1], runs=[run for each in some for run in each.runs]) for some in alike.values()]


def _leave_old_plan(sweep_state: SweepState, view: RunState) -> None:
    record = sweep_state.record.run(view.index)
    record.cancel(view.plan)  # should a job of the old plan yet turn up
    if view.is_damaged:
        record.write_status(RunStatus(FORMAT, "failed", view.plan, view.first_job_id, view.first_job_id, []))


def _why_unseen(sweep_state: SweepState) -> str:
    if not sweep_state.is_local:
        return "the scheduler cannot be asked from here just now"
    hosts = ", ".join(sorted({batch.author.host for batch, _ in sweep_state.contents.batches.values()}))
    return f"dist_local ran it on {hosts}, whose processes cannot be seen from here. Resume it there."


def _may_resume(sweep_state: SweepState, view: RunState, *, also_completed: bool) -> bool:
    if view.is_unsubmitted:
        return True
    if view.is_live or (view.state == "completed" and not also_completed):
        return False
    if files.NewerFormat.CURE in view.reason:
        raise UsageError(view.reason)
    # A job that has not put its run's last attempt on record may still be saving.
    queued = (sweep_state.queue or {}).get(view.job_id or "")
    if queued is not None and not queued.is_over and view.last is not None and view.last.ended_by is None:
        log.warning("Run #%d is left out: job %s is still ending", view.index, view.job_id)
        return False
    return True


def _todays(sweep_state: SweepState, sweep: Sweep, old: Code) -> Code:
    if isinstance(sweep.app, Pickled):
        log.warning("The task function itself was pickled and stays as it was; what it imports is today's")
    copy = sweep_state.record.code_dir(secrets.token_hex(6)) if old.copy else None
    listing = code_snapshot.list_code(old, sweep_state.record.sweep_dir, copy)
    log.info("Code: %s", listing.summary)
    return listing.make()


def _parse(keys: Sequence[str]) -> dict[str, Any]:
    """Parse launcher keys with Hydra's grammar, so that they read as on the sweep's command line."""
    changed = OmegaConf.create()
    for text in keys:
        override = overrides.parse(text)
        key = override.key_or_group.removeprefix("hydra.launcher.")
        if key in _FOR_THE_WHOLE_SWEEP or override.is_sweep_override() or override.is_delete():
            hint = (
                f"see {_FOR_THE_WHOLE_SWEEP[key]}"
                if key in _FOR_THE_WHOLE_SWEEP
                else "give one value, or null"
            )
            raise UsageError(f"resume cannot take {text}: {hint}.")
        if problem := validation.why_unknown(key.partition(".")[0]):
            raise UsageError(f"{problem} For a key of the app's own, write --set {text}.")
        OmegaConf.update(changed, key, override.value())
    result: Any = OmegaConf.to_container(changed)
    if not isinstance(result.get("additional_parameters", {}), dict):
        raise UsageError("Name the sbatch option to change: additional_parameters.NAME=VALUE.")
    return dict(result)
