"""From `[DIR] [RUN...]` on the command line to a sweep and its runs."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import RECORD_NAME, SweepRecord
from dist_runtime.record.plan import Sweep
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.system.files import DamagedRecord, NewerFormat

_DEEPEST = 6
_MOST_FOLDERS = 20_000
_NO_SWEEP_BELOW = {".hydra", "pyvenv.cfg", "conda-meta"}


@dataclass(frozen=True)
class Opened:
    """A sweep that a command works on. Its runs can be shown even if its description is damaged."""

    sweep_state: SweepState
    _sweep: Sweep | DamagedRecord

    @property
    def sweep(self) -> Sweep:
        if isinstance(self._sweep, DamagedRecord):
            raise self._sweep
        return self._sweep

    @property
    def problems(self) -> list[str]:
        own = [str(self._sweep)] if isinstance(self._sweep, DamagedRecord) else []
        return [*own, *self.sweep_state.problems.values()]

    def output_dir(self, view: RunState) -> Path | None:
        if isinstance(self._sweep, DamagedRecord):
            return None
        return self.sweep_state.record.output_dir(self._sweep, view.run, view.first_job_id)


def open_sweep(folder: str | None) -> Opened:
    """Open the sweep in this folder, or else the newest below it."""
    record = SweepRecord(_find(Path(os.path.abspath(folder or "."))))
    if folder is not None and record.sweep_dir in Path(os.path.abspath(folder)).parents:
        raise UsageError(f"{folder} lies inside a sweep. Give {record.sweep_dir}, and then a run's number.")
    sweep: Sweep | DamagedRecord
    try:
        sweep = record.read_sweep()
    except NewerFormat:
        raise
    except DamagedRecord as error:
        sweep = error
    is_local = sweep.is_local if isinstance(sweep, Sweep) else not any(record.path.glob("batches/*.sh"))
    return Opened(SweepState(record, is_local=is_local), sweep)


def split_words(words: Sequence[str]) -> tuple[str | None, list[int], list[str]]:
    """The folder, the runs and the `KEY=VALUE`s. A folder whose name is a number is written `./3`."""
    has_folder = bool(words) and not words[0].isdecimal() and ("=" not in words[0] or os.path.isdir(words[0]))
    rest = words[has_folder:]
    if odd := [word for word in rest if not word.isdecimal() and "=" not in word]:
        raise UsageError(
            f"{odd[0]!r} is no run. Give the sweep's folder first, and then the runs by their numbers."
        )
    runs = [int(word) for word in rest if word.isdecimal()]
    return words[0] if has_folder else None, runs, [word for word in rest if not word.isdecimal()]


def choose(views: list[RunState], indices: Sequence[int]) -> list[RunState]:
    """The runs with these indices, or all if none is named."""
    wanted = set(indices)
    if unknown := wanted - {view.index for view in views}:
        known = f"{views[0].index} to {views[-1].index}" if views else "none"
        has = f"Its only run is {views[0].index}" if len(views) == 1 else f"Its runs are {known}"
        raise UsageError(f"This sweep has no run {min(unknown)}. {has}.")
    return [view for view in views if not wanted or view.index in wanted]


def _find(start: Path) -> Path:
    """The sweep that a folder is or is in, or else the newest below it."""
    if not start.is_dir():
        raise UsageError(
            f"There is no folder {start}. Give a sweep's folder, or none for the newest below here."
        )
    for folder in (start, *start.parents):
        if SweepRecord(folder).sweep_file.exists():
            return folder
    found: list[Path] = []
    level, visited = [start], 0
    for _ in range(_DEEPEST):
        if (visited := visited + len(level)) > _MOST_FOLDERS:
            break
        found += [folder for folder in level if os.path.exists(SweepRecord(folder).sweep_file)]
        level = [below for folder in level for below in _subfolders(folder)]
    if not found:
        raise UsageError(
            f"No sweep of dist_slurm or dist_local is found in or below {start}. Give its folder."
        )
    return max(found, key=lambda folder: SweepRecord(folder).sweep_file.stat().st_mtime)


def _subfolders(folder: Path) -> list[Path]:
    try:
        entries = list(os.scandir(folder))
        if {entry.name for entry in entries} & {RECORD_NAME, *_NO_SWEEP_BELOW}:
            return []
        return [Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    except OSError:
        return []
