"""The steps that a new sweep and `resume` share: check the groups, then submit and say what was done."""

import contextlib
import logging

from dist_runtime.record.plan import Code, Group
from dist_runtime.scheduler.interface import AtLimit, Unreachable
from dist_runtime.sweep.plan.validation import parse_settings
from dist_runtime.sweep.status.display import printable, runs
from dist_runtime.sweep.status.events import MANY_RUNS
from dist_runtime.sweep.status.state import RunState
from dist_runtime.sweep.submit import submitter as submitters
from dist_runtime.sweep.submit.targets import Target

log = logging.getLogger(__name__)


def check(target: Target, groups: list[Group], code: Code, *, ask_scheduler: bool) -> None:
    """Refuses before anything is queued."""
    for prepared in [submitters.prepare(target, group, code) for group in groups]:
        if ask_scheduler:
            with contextlib.suppress(AtLimit, Unreachable):
                prepared.rehearse()


def submit(submitter: submitters.Submitter, groups: list[Group]) -> list[RunState]:
    for group in groups:
        summary = submitter.target.shape(parse_settings(group.keys)).summary
        log.info("Layout of %s: %s", runs(len(group.runs)), summary)
    before = len(submitter.submitted)
    indices = {run.index for group in groups for run in group.runs}
    submitter.feed(only=indices)
    if submitter.submitted[before:]:  # so the controller answers
        for warning in {
            submitters.prepare(submitter.target, group, Code([])).warning() for group in groups
        } - {""}:
            log.warning("%s", warning)
    views = [view for view in submitter.sweep_state.look(asking=False) if view.index in indices]
    if len(views) > MANY_RUNS:
        log.info(
            "Submitted as jobs %s", ", ".join(sent.id for sent in submitter.submitted[before:]) or "none"
        )
    for view in views if len(views) <= MANY_RUNS else []:
        job = f"job {view.job_id}" if view.job_id else "no job yet"
        log.info("\t#%d (%s) : %s", view.index, job, printable(" ".join(view.run.overrides)))
    if left := sum(view.is_live and view.job_id is None for view in views):
        log.warning("%d of the runs are held back by %s.", left, submitter.held_by)
    return views
