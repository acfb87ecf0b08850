"""`extend=true`: telling the points that a sweep has from those that it lacks."""

import filecmp
import logging
import os
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import SweepRecord
from dist_runtime.record.plan import Code, Pickled, Replay, Sweep
from dist_runtime.sweep import overrides
from dist_runtime.sweep.plan.code_snapshot import Listing
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.system.files import DamagedRecord

log = logging.getLogger(__name__)


def sweep_to_extend(record: SweepRecord, today: Sweep) -> Sweep:
    """The sweep in this folder. Raises UsageError unless today's command can add to it."""
    try:
        sweep = record.read_sweep()
    except FileNotFoundError:
        raise UsageError(
            f"hydra.launcher.extend=true, but there is no sweep in {record.sweep_dir}. Set hydra.sweep.dir "
            "to the folder of the one to add to, or leave extend out to begin one."
        ) from None
    except DamagedRecord as error:
        raise UsageError(str(error)) from None
    for what, (then, now) in {
        "the folder": (os.path.realpath(sweep.folder), os.path.realpath(today.folder)),
        "the working folder": (sweep.cwd, today.cwd),
        "the launcher": tuple("dist_local" if each.is_local else "dist_slurm" for each in (sweep, today)),
        "the app": (_app(sweep), _app(today)),
        "the config": (sweep.config_name, today.config_name),
        "the Python of": (os.path.dirname(sweep.executable), os.path.dirname(today.executable)),
    }.items():
        if then != now:
            raise UsageError(
                f"The sweep in {record.sweep_dir} was made with {what} {then}, and this command has {now}. "
                "Extend it as it was made, or begin a new sweep."
            )
    return sweep


def match(
    views: list[RunState], points: Sequence[Sequence[str]], taken: Collection[int]
) -> list[RunState | None]:
    """For each list of overrides a run that has it, or None. Each run serves once, unless it is `taken`."""
    by_point: dict[object, deque[RunState]] = defaultdict(deque)
    for view in views:
        if view.index not in taken:
            by_point[overrides.point(view.run.overrides)].append(view)
    alike = (by_point[overrides.point(each)] for each in points)
    return [runs.popleft() if runs else None for runs in alike]


def code_for_new_runs(listing: Listing, last: Code, sweep: Sweep) -> Code:
    """Today's code, which is copied if it is not as the sweep's last plan has it."""
    if isinstance(sweep.app, Pickled):
        log.warning("The task function itself was pickled and stays as it was; what it imports is today's")
    if not (last.copy and listing.code.copy):
        if last.commit != listing.code.commit:
            log.warning("The code has changed since the sweep's last runs. The new ones use today's")
        return listing.make()
    changed = [path for path in listing.sizes if not _is_same(path, Path(f"{last.copy}{path}"))]
    if not changed and len(listing.sizes) == last.files:
        return last
    names = ", ".join(os.path.relpath(path) for path in changed[:5]) + ", ..." * (len(changed) > 5)
    log.warning(
        "The code has changed since the sweep's last runs (%s). The new ones use today's",
        names or "files are gone",
    )
    return listing.make()


def _app(sweep: Sweep) -> str:
    return f"{sweep.app.target}:{sweep.app.function}" if isinstance(sweep.app, Replay) else sweep.task_name


def _is_same(one: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(one, other, shallow=False)
