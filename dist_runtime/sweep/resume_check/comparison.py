"""Where to restart a run, and where two runs part, as pure functions of their traces."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dist_runtime.record.trace import Step

Trace = Mapping[int, Step]  # one rank's, by step

_MOST_NAMED = 4


@dataclass(frozen=True, order=True)
class Difference:
    """The first step at which two runs are not the same."""

    step: int
    rank: int
    what: str
    random_state_differs: bool = False


def has_ended(trace: Trace) -> bool:
    """Whether the app got to its end within the steps that were asked for."""
    return not any(step.is_past_the_end for step in trace.values())


def epoch_ends(trace: Trace) -> list[int]:
    """The last steps of the epochs that another one follows."""
    steps = _steps(trace)
    return [step.number for step, after in itertools.pairwise(steps) if step.epoch != after.epoch]


def choose_restarts(trace: Trace) -> list[int]:
    """The first step, the middle and the end of the first epoch, and two late steps in a row.

    The last one too if the app ends there, to try what follows its loop.
    """
    numbers = [step.number for step in _steps(trace)][:-1]
    if not numbers:
        return []
    ends = epoch_ends(trace)
    first, last = numbers[0], numbers[-1]
    # Late in the run, a restart has the most to lose. Two in a row meet both halves of an alternation.
    wanted = [first, *ends[:1], (first + (ends[0] if ends else last)) // 2, last - (last - first) // 8]
    wanted.append(wanted[-1] - 1)
    chosen = {min(numbers, key=lambda number: abs(number - step)) for step in wanted}
    return sorted(chosen | ({max(trace)} if has_ended(trace) else set()))


def first_difference(one: Trace, other: Trace, rank: int) -> Difference | None:
    """Compare two runs step by step.

    What never changes in either is left out: a weight that is drawn at random and never used is no result.
    """
    ignored = _constant(one) & _constant(other)
    for number in sorted(one.keys() | other.keys()):
        ours, theirs = one.get(number), other.get(number)
        if ours is None or theirs is None:
            return Difference(
                number, rank, f"only the {'second' if ours is None else 'first'} run takes that step"
            )
        paths = (path for path in ours.state | theirs.state if path not in ignored)
        if differing := [path for path in paths if ours.state.get(path) != theirs.state.get(path)]:
            return Difference(number, rank, _name(differing), ours.random != theirs.random)
    return None


def likely_causes(difference: Difference, restarts: Sequence[int], trace: Trace) -> list[str]:
    """What an app most often does to differ in this way, the likeliest first."""
    causes = [
        "a variable that lives from step to step but is not in the Checkpointer's state, such as a counter, "
        "a running sum or a scheduler. Put it there; numbers go into a dict",
        "a random generator of the app's own. Put it into the state",
        "a change that is made once, as in `if epoch == 1: unfreeze()`. Write it as `if epoch >= 1`",
        "a `break`, or other work, after the call of step(). Put it before that call, or at the next turn's "
        "top",
        "a loader that the app iterates or prefetches by itself. Pass it to epochs()",
    ]
    if any(step.epoch is not None for step in trace.values()):
        causes.append(
            "`enumerate(batches)`, which starts again from 0. Use `enumerate(batches, batches.start)`"
        )
    if difference.random_state_differs:
        causes.insert(
            0, "random numbers that are drawn, or a seed that is set, between restore() and the step"
        )
    if last_restart(difference, restarts) in epoch_ends(trace):
        causes.insert(0, "code before or after an epoch's inner loop, which runs again for a resumed epoch")
    return causes


def last_restart(difference: Difference, restarts: Sequence[int]) -> int | None:
    """The step after which the run was last restarted before this difference."""
    return max((step for step in restarts if step < difference.step), default=None)


def _steps(trace: Trace) -> list[Step]:
    return [step for _, step in sorted(trace.items()) if not step.is_past_the_end]


def _constant(trace: Trace) -> set[str]:
    first, *later = _steps(trace) or [Step(0)]
    return {
        path for path, value in first.state.items() if all(step.state.get(path) == value for step in later)
    }


def _name(paths: list[str]) -> str:
    more = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
    return f"{', '.join(paths[:_MOST_NAMED])}{more} differ{'s' if len(paths) == 1 else ''}"
