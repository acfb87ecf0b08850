"""Samples, taken in turns, as rows of a Markdown table."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

HEADER = "| What | Ours | Beside | Result | Target | Met |\n| --- | --- | --- | --- | --- | --- |"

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


def row(what: str, ours: str, beside: str, result: str, target: str, is_met: bool | None) -> str:
    verdict = {True: "yes", False: "**no**", None: ""}[is_met]
    return f"| {what} | {ours} | {beside} | {result} | {target} | {verdict} |"


def ratio(what: str, unit: str, samples: Mapping[str, Sequence[float]], most: float | None) -> str:
    """Our median over that of the best of the others."""
    peers = {name: values for name, values in samples.items() if name != "ours"}
    share = statistics.median(samples["ours"]) / min(map(statistics.median, peers.values()))
    beside = "; ".join(f"{name} {figure(values, unit)}" for name, values in peers.items())
    target, is_met = ("", None) if most is None else (f"at most {most:g}", share <= most)
    return row(what, figure(samples["ours"], unit), beside, f"{share:#.3g}", target, is_met)


def bounded(what: str, unit: str, samples: Mapping[str, Sequence[float]], most: float) -> str:
    """Our median against a bound of its own, with the others beside it."""
    beside = "; ".join(f"{name} {figure(values, unit)}" for name, values in samples.items() if name != "ours")
    is_met = statistics.median(samples["ours"]) <= most
    return row(what, figure(samples["ours"], unit), beside, "", f"at most {most:g} {unit}".strip(), is_met)


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
