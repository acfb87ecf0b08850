"""`dist-sweep resume`: a new plan for runs that failed or were cancelled, in their own folders."""

import logging
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import FORMAT, Code, Group, Pickled, Plan, Sweep
from dist_runtime.record.status import RunStatus
from dist_runtime.sweep.plan import code_snapshot, validation
from dist_runtime.sweep.status.state import RunState, SweepState
from dist_runtime.sweep.submit import submitting
from dist_runtime.sweep.submit.submitter import Submitter
from dist_runtime.system import files

log = logging.getLogger(__name__)

_FOR_THE_WHOLE_SWEEP = {"wait": "--wait", "dry_run": "status", "snapshot": "--new-code"}


def replan(
    submitter: Submitter, views: list[RunState], changes: Sequence[str], new_code: bool
) -> list[Group]:
    """Put those runs on record as not submitted. The survey must have looked at all jobs just now."""
    sweep_state, sweep = submitter.sweep_state, submitter.sweep
    if Path(sweep.folder).resolve() != sweep_state.record.sweep_dir.resolve():
        raise UsageError(
            f"This sweep was made in {sweep.folder}, and its runs write there. Move it back to resume it."
        )
    if sweep_state.queue is None or sweep_state.problems:
        why = min(sweep_state.problems.values(), default=_why_unseen(sweep_state))
        raise UsageError(f"Nothing is resumed, since it could double a live run: {why}")
    chosen = [view for view in views if _may_resume(sweep_state, view)]
    # Under their own plan, only one job can claim each, whoever else is submitting them just now.
    as_planned = [view for view in chosen if view.is_unsubmitted and not (changes or new_code)]
    chosen = [view for view in chosen if not view.is_unsubmitted or changes or new_code]
    changed, by_code = _parse(changes), dict[str | None, tuple[Code, dict[int, Group]]]()
    for view in chosen:
        code, old = sweep_state.plans[view.plan].code, sweep_state.group_of(view)
        _, groups = by_code.setdefault(None if new_code else code.copy, (code, {}))
        if id(old) not in groups:
            groups[id(old)] = Group(_merged(old.keys, changed), [])
        groups[id(old)].runs.append(view.run)
    plans = [(code, list(groups.values())) for code, groups in by_code.values()]
    for code, its_groups in plans:
        if not new_code:
            code_snapshot.check_whole(code)
        submitting.check(submitter.target, its_groups, code, ask_scheduler=True)
    for view in chosen:
        sweep_state.record.run(view.index).cancel(view.plan)  # should a job of the old plan yet turn up
        if view.is_damaged:
            status = RunStatus(FORMAT, "failed", view.plan, view.first_job_id, view.first_job_id, [])
            sweep_state.record.run(view.index).write_status(status)
    for number, (code, its_groups) in enumerate(plans, start=max(sweep_state.plans, default=-1) + 1):
        plan = Plan(number, time.time(), _todays(sweep_state, sweep, code) if new_code else code, its_groups)
        try:
            files.write(sweep_state.record.plan_file(number), plan, exclusive=True)
        except FileExistsError:
            raise UsageError(
                "Another process is submitting runs of this sweep. Look at `status`, and try again."
            ) from None
    left: dict[int, Group] = {}
    for view in as_planned:
        group = sweep_state.group_of(view)
        left.setdefault(id(group), Group(group.keys, [])).runs.append(view.run)
    return [*left.values(), *(group for _, its_groups in plans for group in its_groups)]


def _why_unseen(sweep_state: SweepState) -> str:
    if not sweep_state.is_local:
        return "the scheduler cannot be asked from here just now"
    hosts = ", ".join(sorted({batch.author.host for batch, _ in sweep_state.batches.values()}))
    return f"dist_local ran it on {hosts}, whose processes cannot be seen from here. Resume it there."


def _may_resume(sweep_state: SweepState, view: RunState) -> bool:
    if view.is_unsubmitted:
        return True
    if view.is_live or view.state == "completed":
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


def _parse(changes: Sequence[str]) -> dict[str, Any]:
    """With Hydra's own grammar, so that a key reads as it does on the sweep's command line."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    changed = OmegaConf.create()
    for text in changes:
        try:
            override = OverridesParser.create().parse_override(text)
        except HydraException as error:
            raise UsageError(f"{text} is no launcher key with a value: {error}") from None
        key = override.key_or_group.removeprefix("hydra.launcher.")
        if key in _FOR_THE_WHOLE_SWEEP or override.is_sweep_override() or override.is_delete():
            hint = (
                f"see {_FOR_THE_WHOLE_SWEEP[key]}"
                if key in _FOR_THE_WHOLE_SWEEP
                else "give one value, or null"
            )
            raise UsageError(f"resume cannot take {text}: {hint}.")
        if problem := validation.why_unknown(key.partition(".")[0]):
            raise UsageError(f"{problem} The app's own overrides cannot change; start a new sweep for that.")
        OmegaConf.update(changed, key, override.value())
    result: Any = OmegaConf.to_container(changed)
    return dict(result)


def _merged(keys: dict[str, Any], changed: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(changed.get("additional_parameters", {}), dict):
        raise UsageError("Name the sbatch option to change: additional_parameters.NAME=VALUE.")
    options = {**keys.get("additional_parameters", {}), **changed.get("additional_parameters", {})}
    return {**keys, **changed, "additional_parameters": options}
