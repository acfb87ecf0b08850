"""A search's trials as planned runs. Their points are drawn only as jobs claim them."""

import dataclasses
from collections.abc import Iterator

from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.record.search import Search
from dist_runtime.search import space
from dist_runtime.sweep import overrides
from dist_runtime.sweep.plan.planner import PlannedRun, Planner
from dist_runtime.sweep.plan.search_keys import Asked
from dist_runtime.sweep.status.run_state import RunState

_MOST_TRIED = 20  # of a choice's values


def plan_trials(planner: Planner, asked: Asked, indices: range) -> list[PlannedRun]:
    """Raises UsageError if the point could change a trial's job or its folder."""
    search = asked.search
    some = space.by_number(search, indices.start)
    first = planner.plan([*some.overrides, *asked.fixed], indices.start)
    for key, coordinates in _variants(search, some.coordinates):
        point = space.point_at(search.space, coordinates)
        _check_alike(key, first, planner.plan([*point.overrides, *asked.fixed], indices.start))
    planned = (planner.plan([*some.overrides, *asked.fixed], index) for index in indices)
    return [dataclasses.replace(each, run=replace(each.run, overrides=asked.fixed)) for each in planned]


def continued(asked: Asked, earlier: Search | None, views: list[RunState]) -> Asked:
    """The search with which to extend a sweep. Raises UsageError unless it is the one that the sweep has."""
    if earlier is None:
        raise UsageError(
            "This sweep is no search, so dist_search cannot extend it. Give the search a new folder."
        )
    search = asked.search if asked.has_seed else replace(asked.search, seed=earlier.seed)
    if {each.key: each for each in search.space} == {each.key: each for each in earlier.space}:
        search = replace(search, space=earlier.space)  # whose order the points follow from
    searched = set(earlier.names)
    unchanged = (view.run.overrides for view in views if not view.run.changes)
    fixed = [text for text in next(unchanged, asked.fixed) if overrides.as_texts([text]).keys() - searched]
    differing = [name for name in Search.__struct_fields__ if getattr(search, name) != getattr(earlier, name)]
    found = [name.replace("_", " ") for name in differing if name != "n_jobs"]
    found += sorted(f"value of {key}" for key, _ in overrides.point(fixed) ^ overrides.point(asked.fixed))
    if found:
        raise UsageError(
            f"The sweep's search has another {found[0]}, so its trials would not compare with these. "
            "Change only n_trials, n_jobs and launcher keys, or give the search a new folder."
        )
    return dataclasses.replace(asked, search=search)


def _variants(
    search: Search, coordinates: dict[str, int | float]
) -> Iterator[tuple[str, dict[str, int | float]]]:
    for each in search.space:
        for other in range(min(len(each.choices), _MOST_TRIED)) if each.choices else (each.low, each.high):
            yield each.key, coordinates | {each.key: other}


def _check_alike(key: str, one: PlannedRun, other: PlannedRun) -> None:
    differing = [f"hydra.launcher.{name}" for name in one.keys if one.keys[name] != other.keys.get(name)]
    differing += ["hydra.job.env_set"] * (one.run.startup_env != other.run.startup_env)
    if differing:
        raise UsageError(
            f"{key} changes {differing[0]}, but a search runs one trial after another in the same job. Give "
            f"that key a fixed value, or make a search for each value of {key}."
        )
    if (one.run.sweep_dir, one.run.subdir) != (other.run.sweep_dir, other.run.subdir):
        raise UsageError(
            f"{key} changes a trial's folder, which is needed before its point is drawn, and which two "
            "trials with the same point would share. Set hydra.sweep.subdir='${hydra.job.num}'."
        )
