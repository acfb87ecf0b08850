"""What a search asks for, and what is noted of each trial."""

import itertools
from typing import Any, Literal

from msgspec import Struct

Direction = Literal["minimize", "maximize"]


class Dimension(Struct, frozen=True, omit_defaults=True):
    """A parameter's range. A choice and a stepped range are the numbers of their values, from 0."""

    key: str  # as in an override
    kind: Literal["choice", "steps", "int", "float"]
    low: int | float
    high: int | float
    is_log: bool = False
    choices: list[tuple[str, Any]] = []  # each as it is written, and as a value
    start: int | float = 0
    step: int | float = 1


class EarlyStopping(Struct, frozen=True):
    """Successive halving."""

    min_steps: int
    reduction_factor: float

    def rung_step(self, rung: int) -> int:
        """The step at which trials are compared for the time with this number, from 0."""
        return round(self.min_steps * self.reduction_factor**rung)

    def rungs_until(self, step: int) -> int:
        """How many rungs lie at or before this step."""
        return next(rung for rung in itertools.count() if self.rung_step(rung) > step)


class Search(Struct, frozen=True):
    """The keys of `dist_search`. Its trials are the runs of the groups that have it."""

    space: list[Dimension]
    n_jobs: int
    direction: Direction
    metric: str | None
    sampler: Literal["tpe", "random", "grid"]
    sampler_options: dict[str, Any]
    seed: int
    early_stopping: EarlyStopping | None

    @property
    def names(self) -> list[str]:
        """The keys that are searched, without the plus of an override that adds one."""
        return [each.key.lstrip("+") for each in self.space]


class Point(Struct, frozen=True):
    """What has been drawn for a trial."""

    coordinates: dict[str, int | float]  # by key
    overrides: list[str]
    values: dict[str, Any]


class Decision(Struct, frozen=True):
    """A trial's value at a rung, and what came of it."""

    step: int
    value: float
    stops: bool


class SweeperEnd(Struct, frozen=True):
    """Whether another plugin's sweeper, which lives in the launcher's process, has got to its end."""

    host: str
    pid: int
    since: float
    n_trials: int | None
    has_ended: bool = False
