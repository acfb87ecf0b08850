"""From `[DIR] [RUN...]` on the command line to a sweep and its runs."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dist_runtime.errors import UsageError
from dist_runtime.record.folder import RECORD_NAME, SweepRecord
from dist_runtime.record.plan import Sweep
from dist_runtime.sweep import overrides
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.state import SweepState
from dist_runtime.system.files import DamagedRecord, NewerFormat
from dist_runtime.system.words import first_few

_RANGES = re.compile(r"\d{1,18}(-\d{1,18})?(,\d{1,18}(-\d{1,18})?)*")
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
        return [*own, *self.sweep_state.contents.problems.values()]

    def problems_with(self, views: Sequence[RunState]) -> list[str]:
        """`problems`, and the damage to these runs' records."""
        return [*self.problems, *(view.reason for view in views if view.is_damaged)]

    def locate(self, path: Path) -> Path:
        """Where a path on record is now, if the sweep folder has been moved."""
        return (
            path
            if isinstance(self._sweep, DamagedRecord)
            else self.sweep_state.record.locate(self._sweep, path)
        )

    def output_dir(self, view: RunState) -> Path | None:
        if isinstance(self._sweep, DamagedRecord):
            return None
        return self.sweep_state.record.output_dir(self._sweep, view.run, view.first_job_id)


def open_sweep(folder: str | None) -> Opened:
    """Open the sweep in this folder, or else the newest below it."""
    if folder == "":  # as from a variable that is not set
        raise UsageError("The sweep's folder is an empty text. Give a folder, or none for the newest sweep.")
    record = SweepRecord(sweeps_below(Path(os.path.abspath(folder or ".")))[-1])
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


@dataclass(frozen=True)
class Words:
    """The `[DIR] [RUN...]` of a command."""

    folder: str | None
    ranges: list[range]
    pairs: list[str]  # KEY=VALUE


def split_words(words: Sequence[str]) -> Words:
    """Sort a command's words. A folder whose name is a number is written `./3`."""
    is_runs = bool(words) and ("=" in words[0] or _RANGES.fullmatch(words[0]))
    has_folder = bool(words) and not words[0].isdecimal() and (not is_runs or os.path.isdir(words[0]))
    ranges, pairs = [], [word for word in words[has_folder:] if "=" in word]
    for word in (word for word in words[has_folder:] if "=" not in word):
        if not _RANGES.fullmatch(word):
            raise UsageError(
                f"{word!r} is no run. Give the sweep's folder first, and then runs such as 3, 0-7 or lr=0.1."
            )
        for low, _, high in (part.partition("-") for part in word.split(",")):
            if int(high or low) < int(low):
                raise UsageError(f"The range {word} runs backwards. Write {high}-{low}.")
            ranges.append(range(int(low), int(high or low) + 1))
    return Words(words[0] if has_folder else None, ranges, pairs)


def choose(views: list[RunState], ranges: Sequence[range], pairs: Sequence[str] = ()) -> list[RunState]:
    """The runs that are in any of the ranges, if there are some, and have all of these overrides."""
    indices = {view.index for view in views}
    if unknown := {end for each in ranges for end in (each[0], each[-1])} - indices:
        known = f"{views[0].index} to {views[-1].index}" if views else "none"
        has = f"Its only run is {views[0].index}" if len(views) == 1 else f"Its runs are {known}"
        raise UsageError(f"This sweep has no run {min(unknown)}. {has}.")
    chosen = [view for view in views if not ranges or any(view.index in each for each in ranges)]
    by_key = defaultdict(list)
    for pair in pairs:
        by_key[overrides.key_of(pair)].append(pair)
    for key, alternatives in by_key.items():
        chosen = _with_override(chosen, key, alternatives)
    return chosen


def override_keys(views: list[RunState]) -> list[str]:
    """The keys that some of these runs override."""
    return list(dict.fromkeys(key for view in views for key in overrides.as_texts(view.run.overrides)))


def _with_override(views: list[RunState], key: str, pairs: list[str]) -> list[RunState]:
    if key not in override_keys(views):
        raise UsageError(
            f"No such run overrides {key}. The keys to choose by are: "
            f"{', '.join(override_keys(views)) or 'none'}."
        )
    wanted = {overrides.meaning(value) for pair in pairs for value in overrides.choices(pair)}
    having = [(view, overrides.as_values(view.run.overrides)) for view in views]
    if found := [
        view for view, values in having if key in values and overrides.meaning(values[key]) in wanted
    ]:
        return found
    known = dict.fromkeys(filter(None, (overrides.as_texts(view.run.overrides).get(key) for view in views)))
    raise UsageError(f"No such run has {pairs[0]}. The values of {key} are: {first_few(known, 20)}.")


def sweeps_below(start: Path) -> list[Path]:
    """The sweep that a folder is or is in, or else all below it, the newest last."""
    if not start.is_dir():
        raise UsageError(
            f"There is no folder {start}. Give a sweep's folder, or none for the newest below here."
        )
    for folder in (start, *start.parents):
        if SweepRecord(folder).sweep_file.exists():
            return [folder]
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
    return sorted(found, key=_newness)


def _newness(folder: Path) -> tuple[float, bool]:
    """When the sweep was made. It counts as newer than its copies."""
    record = SweepRecord(folder)
    try:
        sweep = record.read_sweep()
    except (OSError, DamagedRecord):
        return record.sweep_file.stat().st_mtime, False
    return sweep.created, record.is_home_of(sweep)


def _subfolders(folder: Path) -> list[Path]:
    try:
        entries = list(os.scandir(folder))
        if {entry.name for entry in entries} & {RECORD_NAME, *_NO_SWEEP_BELOW}:
            return []
        return [Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    except OSError:
        return []
