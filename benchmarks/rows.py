"""Samples, taken in turns, as rows of a Markdown table."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from benchmarks.lab import FORKING, OURS, STOCK, TORCHRUN

_COLUMNS = (OURS, STOCK, TORCHRUN, FORKING)

HEADER = (
    "| What | Ours | Stock | torchrun | Forking torchrun | Other | Result | Target | Met |\n"
    + "| --- " * 9
    + "|"
)

Samples = dict[str, dict[str, list[float]]]  # by what is measured, then by contender


def in_turns(runs: int, contenders: Sequence[str], measure: Callable[[str], Mapping[str, float]]) -> Samples:
    samples: Samples = defaultdict(lambda: defaultdict(list))
    for name in list(contenders) * runs:
        for what, value in measure(name).items():
            samples[what][name].append(value)
    return samples


def figure(values: Sequence[float], unit: str) -> str:
    """The median, and the range."""
    low, middle, high = map(_number, (min(values), statistics.median(values), max(values)))
    return f"{middle} {unit}".strip() + (f" ({low} to {high})" if low != high else "")


def row(
    what: str, figures: Mapping[str, str], result: str = "", target: str = "", is_met: bool | None = None
) -> str:
    """`figures` is by contender. Those that have no column of their own share one."""
    others = "; ".join(f"{name} {text}" for name, text in figures.items() if name not in _COLUMNS)
    verdict = {True: "yes", False: "**no**", None: ""}[is_met]
    cells = [what, *(figures.get(name, "") for name in _COLUMNS), others, result, target, verdict]
    return f"| {' | '.join(cells)} |"


def figures(samples: Mapping[str, Sequence[float]], unit: str) -> dict[str, str]:
    return {name: figure(values, unit) for name, values in samples.items()}


def ratio(
    what: str, unit: str, samples: Mapping[str, Sequence[float]], most: Mapping[str, float | None]
) -> str:
    """Our median over those of the peers in `most`, which has the target beside each."""
    shares = {peer: statistics.median(samples[OURS]) / statistics.median(samples[peer]) for peer in most}
    targets = {peer: bound for peer, bound in most.items() if bound is not None}
    return row(
        what,
        figures(samples, unit),
        "; ".join(f"{share:#.3g} of {peer}" for peer, share in shares.items()),
        "at most " + "; ".join(f"{bound:g}" for bound in targets.values()) if targets else "",
        all(shares[peer] <= bound for peer, bound in targets.items()) if targets else None,
    )


def bounded(what: str, unit: str, samples: Mapping[str, Sequence[float]], most: float) -> str:
    """Our median against a bound of its own, with the others beside it."""
    is_met = statistics.median(samples[OURS]) <= most
    return row(what, figures(samples, unit), "", f"at most {most:g} {unit}".strip(), is_met)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
