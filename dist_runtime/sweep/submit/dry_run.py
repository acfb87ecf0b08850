"""`dry_run=true`: what a sweep would do, and what can be known to go wrong, with nothing submitted."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Code, Group, Run
from dist_runtime.scheduler import environment
from dist_runtime.scheduler.interface import ArrayTooLong, AtLimit, Unreachable
from dist_runtime.search import space
from dist_runtime.sweep.plan import output_dirs, sbatch_options
from dist_runtime.sweep.plan.planner import Planner, as_current
from dist_runtime.sweep.status.display import printable
from dist_runtime.sweep.submit import submitter
from dist_runtime.sweep.submit.targets import Target

_SHOWN_TRIALS = 10


def rehearse(
    planner: Planner, target: Target, groups: list[Group], code: Code, folders: Mapping[Path, int]
) -> None:
    """Print each run and script, and ask the scheduler about them. Raises UsageError if anything is wrong."""
    problems = [
        f"Run #{index}: its folder {path} cannot be made, since {why}"
        for path, index in folders.items()
        if (why := output_dirs.why_not_makeable(path))
    ]
    warnings = list[str]()
    for group in groups:
        summary = target.shape(target.settings(group.keys), group).summary
        for run in _as_they_may_be(group):
            print(printable(f"Run #{run.index} ({' '.join(run.overrides) or 'no overrides'}): {summary}"))
            problems += [f"Run #{run.index}: {problem}" for problem in _config_problems(planner, run)]
        if script := submitter.prepare(target, group, code, jobs=len(group.runs)).script:
            print(f"\n{printable(script)}")
            if variables := sbatch_options.variables_that_serve(group.keys, environment.outside_any_job()):
                print(f"From your environment, these serve: {', '.join(variables)}")
            first_job = submitter.prepare(target, group, code)
            warnings += filter(None, [first_job.warning()])
            try:
                print(f"sbatch --test-only: {first_job.rehearse()}\n")
            except AtLimit as limit:
                print(f"sbatch --test-only: the runs would wait for room under {limit}\n")
            except (UsageError, ArrayTooLong, Unreachable) as error:
                problems.append(str(error))
    for warning in warnings:
        print(warning)
    if problems:
        raise UsageError(
            printable("\n".join(["The dry run found problems, and submitted nothing:", *problems]))
        )
    print(f"The dry run found no {'other ' * bool(warnings)}problem, and submitted nothing.")


def _as_they_may_be(group: Group) -> list[Run]:
    """A group's runs. Of a search, the first few with points like those that will be drawn."""
    if (search := group.search) is None:
        return group.runs
    return [space.with_point(run, space.by_number(search, run.index)) for run in group.runs[:_SHOWN_TRIALS]]


def _config_problems(planner: Planner, run: Run) -> list[str]:
    config = planner.compose(run.overrides, run.index)
    config.hydra.runtime.output_dir = f"{run.sweep_dir}/{run.subdir}"
    with as_current(config):
        return list(_unresolved(config, "", skip="hydra"))


def _unresolved(node: DictConfig | ListConfig, prefix: str, skip: str = "") -> Iterator[str]:
    keys: Any = [key for key in node if key != skip] if isinstance(node, DictConfig) else range(len(node))
    for key in keys:
        try:
            value = node[key]
        except MissingMandatoryValue:
            yield f"{prefix}{key!s} is missing (???)"
        except OmegaConfBaseException as error:
            yield f"{prefix}{key!s} does not resolve: {str(error).splitlines()[0]}"
        else:
            if isinstance(value, DictConfig | ListConfig) and value._get_parent() is node:
                yield from _unresolved(value, f"{prefix}{key!s}.")
