"""Points of a search space, by pure functions."""

import math
import random
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dist_runtime.record.plan import Run
from dist_runtime.record.search import Dimension, Point, Search

_GOLDEN = (math.sqrt(5) - 1) / 2


def point_at(space: Sequence[Dimension], coordinates: Mapping[str, int | float]) -> Point:
    """The point that has these coordinates."""
    named = {each.key: _name(each, coordinates[each.key]) for each in space}
    overrides = [f"{key}={text}" for key, (text, _) in named.items()]
    return Point(dict(coordinates), overrides, {key: value for key, (_, value) in named.items()})


def by_number(search: Search, trial: int) -> Point:
    """A point of the grid, or else a random one. It follows from the seed and the trial's number alone."""
    if search.sampler == "grid":
        return point_at(search.space, _in_grid(search, trial))
    dice = random.Random(f"{search.seed} {trial}")
    return point_at(search.space, {each.key: _at_share(each, dice.random()) for each in search.space})


def grid_size(space: Sequence[Dimension]) -> int:
    """How many points a space without float intervals has."""
    return math.prod(map(_size, space))


def with_point(run: Run, point: Point) -> Run:
    """A trial with its point's overrides. Any that it has for the same keys already stay."""
    taken = set(map(_key, run.overrides))
    return replace(
        run, overrides=[*(each for each in point.overrides if _key(each) not in taken), *run.overrides]
    )


def _name(dimension: Dimension, coordinate: int | float) -> tuple[str, object]:
    if dimension.kind == "choice":
        return dimension.choices[int(coordinate)]
    value = dimension.start + coordinate * dimension.step
    if dimension.kind == "steps" and isinstance(value, float):
        value = float(f"{value:.12g}")  # 0.3, and not 0.30000000000000004
    return repr(value), value


def _at_share(dimension: Dimension, share: float) -> int | float:
    low, high = dimension.low, dimension.high + (dimension.kind != "float")
    value = low * (high / low) ** share if dimension.is_log else low + share * (high - low)
    return min(dimension.high, max(low, value if dimension.kind == "float" else math.floor(value)))


def _in_grid(search: Search, trial: int) -> dict[str, int | float]:
    """Step through the grid in long strides, so that its first points are spread over all of it."""
    size = grid_size(search.space)
    stride = size * round(_GOLDEN * 2**32) // 2**32
    while math.gcd(stride, size) != 1:
        stride += 1
    place, coordinates = (search.seed + trial * stride) % size, {}
    for dimension in search.space:
        place, offset = divmod(place, _size(dimension))
        coordinates[dimension.key] = dimension.low + offset
    return coordinates


def _size(dimension: Dimension) -> int:
    return int(dimension.high - dimension.low) + 1


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
