"""`dist-sweep report`: one HTML page that needs nothing else."""

import base64
import hashlib
import statistics
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from importlib import resources

import jinja2
from markupsafe import Markup

from dist_runtime.cli import curves, timeline
from dist_runtime.cli.selection import Opened
from dist_runtime.sweep import overrides
from dist_runtime.sweep.status import best, display
from dist_runtime.sweep.status.cut_short import why_cut_short
from dist_runtime.sweep.status.needs import needs_of
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.table import rounded, telling_metrics

_MOST_CHARTS, _MOST_COLUMNS = 12, 6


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
    now, plans = time.time(), opened.sweep_state.contents.plans
    submitted = {number: plan.created for number, plan in plans.items()}
    rows = [
        _Row(
            view,
            overrides.as_texts(view.run.overrides),
            timeline.spans(view.attempts, submitted, view.is_live, now),
        )
        for view in views
    ]
    varying, names = overrides.varying_keys([row.values for row in rows]), telling_metrics(views)
    output_dirs = {view.index: path for view in views if view.metrics and (path := opened.output_dir(view))}
    search = opened.sweep_state.contents.search
    script = resources.files(__package__).joinpath("report.js").read_text("utf-8")
    attempts = [attempt for view in views for attempt in view.attempts]
    idle = [
        span
        for queue in opened.sweep_state.contents.read_queues()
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
        duration=display.duration,
        number=display.number,
        rounded=rounded,
        percent=_percent,
        goodput=timeline.goodput,
        result=display.result_text,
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
        problems=[
            *opened.problems,
            *display.warnings(views),
            *filter(None, [why_cut_short(opened.sweep_state.record, views)]),
        ],
        rows=rows,
        varying=varying,
        constant=display.shared_overrides(views),
        metrics=names[:_MOST_COLUMNS],
        charts=curves.read_charts(output_dirs, names[:_MOST_CHARTS]),
        best=best.summary(search, views),
        search_charts=curves.search_charts(search, views, min(submitted.values())) if search else [],
        uncharted=len(names[_MOST_CHARTS:]),
        needs=needs_of(attempts),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        by_override={key: groups for key in varying if (groups := _by_value(rows, key))},
        goodput=timeline.goodput(spans),
        idle_s=sum(span.seconds for span in idle),
        spent=spent,
        phases=timeline.PHASES,
        longest_s=max((row.seconds for row in rows), default=0) or 1,
        explain=display.explain,
    )


def _by_value(rows: list[_Row], key: str) -> list[tuple[str, int, float, float, float]]:
    """Each value's count, lowest, mean and highest result, where that says more than the runs themselves."""
    results = defaultdict(list)
    for row in rows:
        if row.number is not None:
            results[row.values.get(key, "")].append(row.number)
    if all(len(found) == 1 for found in results.values()):
        return []
    return [
        (value, len(found), min(found), statistics.mean(found), max(found))
        for value, found in results.items()
    ]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"
