"""A sweep as `status --json` prints it. The keys are public, and so do not follow the record's."""

import dataclasses
from typing import Any

from dist_runtime.cli.selection import Opened
from dist_runtime.record.search import Search
from dist_runtime.record.status import Attempt, Failure
from dist_runtime.sweep.status import best
from dist_runtime.sweep.status.cut_short import why_cut_short
from dist_runtime.sweep.status.needs import cpus_used, needs_of
from dist_runtime.sweep.status.run_state import RunState


def as_json(opened: Opened, views: list[RunState]) -> dict[str, Any]:
    """The sweep and these runs as plain data."""
    search = opened.sweep_state.contents.search
    return {
        "folder": str(opened.sweep_state.record.sweep_dir),
        "problems": opened.problems_with(views),
        "search": search and _search(search, views),
        "cut_short": bool(why_cut_short(opened.sweep_state.record, views)),
        "runs": [_run(opened, view) for view in views],
    }


def _search(search: Search, views: list[RunState]) -> dict[str, Any]:
    found = best.best_trial(search, views)
    return {
        "n_trials": len(views),
        "metric": search.metric,
        "direction": search.direction,
        "seed": search.seed,
        "best": found and {"index": found[0].index, "value": found[1], "overrides": found[0].run.overrides},
    }


def _run(opened: Opened, view: RunState) -> dict[str, Any]:
    plan, output_dir = opened.sweep_state.contents.plans.get(view.plan), opened.output_dir(view)
    needs = needs_of(view.attempts)
    return {
        "index": view.index,
        "overrides": view.run.overrides,
        "state": view.state,
        "reason": view.reason,
        "result": view.result,
        "warnings": view.warnings,
        "job_id": view.job_id,
        "output_dir": output_dir and str(output_dir),
        "step": view.step,
        "seconds_left": view.seconds_left,
        "metrics": view.metrics,
        "stopped_early": view.stopped_early,
        "changes": view.run.changes,
        "needs": needs and dataclasses.asdict(needs),
        "code": plan and plan.code.copy,
        "commit": plan and plan.code.commit,
        "dirty": plan and plan.code.is_dirty,
        "attempts": [_attempt(view, attempt) for attempt in view.attempts],
    }


def _attempt(view: RunState, attempt: Attempt) -> dict[str, Any]:
    return {
        "job_id": attempt.job_id,
        "nodes": attempt.hosts,
        "started": attempt.started,
        "ended": attempt.ended,
        "ended_by": view.ending_of(attempt),
        "first_step": attempt.steps and attempt.steps.first,
        "last_step": attempt.steps and attempt.steps.last,
        "saved_step": attempt.saved_step,
        "result": attempt.result,
        "peak_memory_bytes": attempt.usage and attempt.usage.memory_bytes,
        "cpus_used": cpus_used(attempt),
        "peak_gpu_memory_bytes": (attempt.usage and attempt.usage.gpu_bytes) or None,
        "cause": attempt.failure and _cause(attempt.failure),
    }


def _cause(failure: Failure) -> dict[str, Any]:
    return {
        "rank": failure.rank,
        "node": failure.host,
        "message": failure.headline,
        "traceback": failure.traceback,
    }
