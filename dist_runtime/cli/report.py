"""`dist-sweep report`: one HTML page that needs nothing else, and runs no script."""

import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from importlib import resources

import jinja2

from dist_runtime.cli import timeline
from dist_runtime.cli.selection import Opened
from dist_runtime.sweep.status import display
from dist_runtime.sweep.status.run_state import RunState


@dataclass(frozen=True)
class _Row:
    view: RunState
    values: dict[str, str]  # of its overrides
    spans: list[timeline.Span]

    @property
    def seconds(self) -> float:
        return sum(span.seconds for span in self.spans)

    @property
    def number(self) -> float | None:
        result = self.view.result
        return result if isinstance(result, int | float) and not isinstance(result, bool) else None


def render(opened: Opened, views: list[RunState]) -> str:
    """The report of these runs, as HTML."""
    now, plans = time.time(), opened.sweep_state.plans
    submitted = {number: plan.created for number, plan in plans.items()}
    rows = [
        _Row(view, _values(view), timeline.spans(view.attempts, submitted, view.is_live, now))
        for view in views
    ]
    keys = list(dict.fromkeys(key for row in rows for key in row.values))
    varying = [key for key in keys if len({row.values.get(key) for row in rows}) > 1]
    attempts = [attempt for view in views for attempt in view.attempts]
    idle = [
        span
        for queue in opened.sweep_state.read_queues()
        for span in timeline.idle(queue.lives, attempts, queue.alive, now)
    ]
    spans = [*(span for row in rows for span in row.spans), *idle]
    spent = Counter[str]()
    for span in spans:
        spent[span.phase] += span.seconds * span.nodes  # type: ignore[assignment]
    pages = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    pages.filters.update(
        duration=_duration, percent=_percent, goodput=timeline.goodput, result=display.result_text
    )
    return pages.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8")).render(
        folder=opened.sweep_state.record.sweep_dir,
        written=time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(now)),
        counts=display.counts(views),
        commits=list(
            dict.fromkeys(
                (plan.code.commit, plan.code.is_dirty) for plan in plans.values() if plan.code.commit
            )
        ),
        problems=[*opened.problems, *display.warnings(views)],
        rows=rows,
        varying=varying,
        constant=[f"{key}={rows[0].values[key]}" for key in keys if key not in varying],
        by_override={key: groups for key in varying if (groups := _by_value(rows, key))},
        goodput=timeline.goodput(spans),
        idle_s=sum(span.seconds for span in idle),
        spent=spent,
        phases=timeline.PHASES,
        longest_s=max((row.seconds for row in rows), default=0) or 1,
        explain=display.explain,
    )


def _values(view: RunState) -> dict[str, str]:
    return {key.lstrip("+"): value for key, _, value in (text.partition("=") for text in view.run.overrides)}


def _by_value(rows: list[_Row], key: str) -> list[tuple[str, int, float, float, float]]:
    """Each value's count, lowest, mean and highest result, where that says more than the runs themselves."""
    results = defaultdict(list)
    for row in rows:
        if row.number is not None:
            results[row.values.get(key, "")].append(row.number)
    if all(len(found) == 1 for found in results.values()):
        return []
    return [
        (value, len(found), min(found), statistics.fmean(found), max(found))
        for value, found in results.items()
    ]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
