"""Where a run's time went, as pure functions of its attempts."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dist_runtime.record.queue import Life
from dist_runtime.record.status import Attempt, Steps

Phase = Literal["queued", "starting", "training", "saving", "redone", "ending", "idle"]
PHASES: tuple[Phase, ...] = ("queued", "starting", "training", "saving", "redone", "ending", "idle")


@dataclass(frozen=True)
class Span:
    """A stretch of a run's time that was spent on one thing."""

    phase: Phase
    seconds: float
    attempt: int
    nodes: float = 0  # allocated; a slot is its share of one


def spans(attempts: Sequence[Attempt], submitted: dict[int, float], is_live: bool, now: float) -> list[Span]:
    """Divide a run's time into spans. `submitted` has each plan's time of submission.

    They are in order, except that an attempt's periodic saves are drawn as one.
    """
    found: list[Span] = []
    clock = 0.0
    for number, attempt in enumerate(attempts):
        is_running = is_live and attempt is attempts[-1] and attempt.ended is None
        end = attempt.ended or (now if is_running else _last_seen(attempt))
        nodes = len(attempt.hosts) / attempt.slots.count
        since = max(clock, submitted.get(attempt.plan, attempt.started))
        # Between a restart in place and the attempt before it, the nodes are still ours.
        is_restart = (
            number > 0 and attempts[number - 1].ended_by in ("crash", "hang") and attempt.started - since < 2
        )
        found.append(
            Span("starting", attempt.started - since, number, nodes)
            if is_restart
            else Span("queued", attempt.started - since, number)
        )
        keeps_all = is_running or attempt.ended_by == "completed"
        parts = _parts(attempt, end, _kept_share(attempt, attempts[number + 1 :], keeps_all))
        found += [Span(phase, seconds, number, nodes) for phase, seconds in parts]
        clock = end
    return [span for span in found if span.seconds > 0]


def idle(
    lives: Mapping[str, Life], attempts: Iterable[Attempt], alive: Container[str], now: float
) -> list[Span]:
    """For each life of a queue's jobs, how long its slots were empty. Jobs in `alive` may still run."""
    by_life = defaultdict(list)
    for attempt in attempts:
        by_life[attempt.life].append(attempt)
    latest = {life.job_id: name for name, life in sorted(lives.items(), key=lambda each: each[1].started)}
    found = []
    for name, life in lives.items():
        own = by_life[name]
        last_seen = max((each.ended or _last_seen(each) for each in own), default=life.started)
        end = life.ended or (now if life.job_id in alive and latest[life.job_id] == name else last_seen)
        used_s = sum((each.ended or end) - each.started for each in own)
        nodes = len(own[0].hosts) if own else 1
        found.append(Span("idle", life.slots * (end - life.started) - used_s, 0, nodes / life.slots))
    return [span for span in found if span.seconds > 0]


def goodput(of: Iterable[Span]) -> float | None:
    """The share of allocated node time that went into steps which were kept."""
    allocated = [(span.phase, span.seconds * span.nodes) for span in of]
    total = sum(seconds for _, seconds in allocated)
    return sum(seconds for phase, seconds in allocated if phase == "training") / total if total else None


def _last_seen(attempt: Attempt) -> float:
    return attempt.steps.last_at if attempt.steps else attempt.started


def _parts(attempt: Attempt, end: float, kept: float) -> list[tuple[Phase, float]]:
    whole, steps = end - attempt.started, attempt.steps
    if steps is None and attempt.can_resume:
        return [("starting", whole)]
    if steps is None:  # the app tells no steps, so all of its time is work
        return [("training", whole * kept), ("redone", whole * (1 - kept))]
    between = max(0, steps.last_at - steps.first_at - steps.saving_s)
    # The first step ends at the first boundary. It is taken to be as long as the others.
    first = (
        min(between / max(1, _count(steps) - 1), steps.first_at - attempt.started) if _count(steps) > 1 else 0
    )
    return [
        ("starting", steps.first_at - first - attempt.started),
        ("training", (first + between) * kept),
        ("saving", steps.saving_s + steps.last_saving_s),
        ("redone", (first + between) * (1 - kept)),
        ("ending", end - steps.last_at - steps.last_saving_s),
    ]


def _kept_share(attempt: Attempt, later: Sequence[Attempt], keeps_all: bool) -> float:
    steps = attempt.steps
    if keeps_all or attempt.saved_blind:
        return 1
    if steps is None or steps.first is None:
        return 0
    resumed = [other.steps.first - 1 for other in later if other.steps and other.steps.first is not None]
    kept_to = min(resumed, default=attempt.saved_step or 0)
    return min(1, max(0, (kept_to - steps.first + 1) / _count(steps)))


def _count(steps: Steps) -> int:
    return 1 if steps.first is None or steps.last is None else max(1, steps.last - steps.first + 1)
