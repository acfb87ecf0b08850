"""A run's metrics on disk: its history as JSON lines that are only ever added to, and the latest of each."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dist_runtime.record.folder import LOGS_NAME
from dist_runtime.system import files

Values = dict[str, int | float]
History = dict[int, Values]  # by step


class Line(Struct, frozen=True, omit_defaults=True, gc=False):
    """One call of `log_metrics`, the start of an attempt, or the step from which that attempt went on."""

    step: int | None = None
    values: Values = {}
    at: int | None = None  # the steps that the run had done, if it tells them
    is_counted: bool = False  # `step` is only the number of the call
    is_start: bool = False
    resumed_at: int | None = None
    has_restored: bool = False  # by a Checkpointer or callback, so calls with no `at` came before that


def history_file(output_dir: Path) -> Path:
    """Where a run with this folder keeps its history."""
    return output_dir / LOGS_NAME / "dist-metrics.jsonl"


def encode(lines: Iterable[Line]) -> bytes:
    """Lines to append. They begin with a newline, which closes one that a kill has cut short."""
    as_json = (replace(line, values=as_strict_json(line.values)) for line in lines)
    return b"\n" + msgspec.json.Encoder().encode_lines(as_json)[:-1]


def as_strict_json(values: Values) -> dict[str, int | float | str]:
    """The values with those that JSON lacks as "NaN", "Infinity" and "-Infinity"."""
    return {
        name: value if math.isfinite(value) else files.encode(value).decode()
        for name, value in values.items()
    }


def read_kept(path: Path) -> list[Line]:
    """The calls in their order, without those of steps that a restart has undone."""
    earlier: list[Line] = []
    own: list[Line] = []  # of the attempt that is being read
    has_resumed = False
    for line in _lines(path):
        if line.step is not None:
            own.append(line)
        elif line.is_start:
            earlier += own if has_resumed else list(_without_repeats(own, earlier))
            own, has_resumed = [], False
        elif (resumed_at := line.resumed_at) is not None:
            earlier = [each for each in earlier if each.at is None or each.at <= resumed_at]
            first_step = 0 if line.has_restored else resumed_at
            kept = _without_repeats(own, earlier, line)
            own = [replace(each, step=first_step) if each.is_counted else each for each in kept]
            has_resumed = True
    if has_resumed:
        return earlier + own
    own = list(_without_repeats(own, earlier))
    return [*_not_past(own, earlier), *own]


def _without_repeats(own: list[Line], earlier: list[Line], resumption: Line | None = None) -> Iterator[Line]:
    """An attempt's calls before its first step, without those that it repeats on its way to where it goes on.

    The untrained model's score, say, would otherwise become the latest.
    """
    last_at = {name: line.at or 0 for line in earlier for name in line.values}
    if not any(last_at.values()):  # so the whole history of an app that tells no steps is not copied
        yield from (line for line in own if line.values)
        return
    openings = {pair for line in earlier if line.at is None for pair in line.values.items()}

    def is_repeat(line: Line, name: str) -> bool:
        if (line.at or 0) >= last_at.get(name, 0):
            return False
        if line.at is None and not (resumption and resumption.has_restored):  # the app may have, by itself
            return (name, line.values[name]) in openings
        return not line.at or resumption is not None

    for line in own:
        if values := {name: each for name, each in line.values.items() if not is_repeat(line, name)}:
            yield replace(line, values=values)


def _not_past(own: list[Line], earlier: list[Line]) -> Iterator[Line]:
    """Earlier attempts' calls, without what lies beyond those of a last one that tells no steps."""
    counts_anew = any(line.is_counted for line in own)
    last_steps = {name: line.step or 0 for line in own for name in line.values}
    for line in earlier:
        step = line.step or 0
        if line.at is not None:
            yield line
        elif not (line.is_counted and counts_anew):
            values = {name: each for name, each in line.values.items() if step <= last_steps.get(name, step)}
            if values:
                yield replace(line, values=values)


def read_history(path: Path) -> History:
    """Each step once, in order. Of a value that was logged twice for a step, the later counts."""
    history: History = {}
    for line in read_kept(path):
        if line.step in history:
            history[line.step].update(line.values)
        elif line.step is not None:
            history[line.step] = line.values
    return dict(sorted(history.items()))


def latest_of(lines: Iterable[Line]) -> Values:
    """The last value of each name."""
    return {name: value for line in lines for name, value in line.values.items()}


def read_latest(path: Path) -> Values:
    """What `latest_of` has given. Empty if the file is missing or damaged."""
    with contextlib.suppress(OSError, files.DamagedRecord):
        return files.read(path, Values)
    return {}


def _lines(path: Path) -> Iterator[Line]:
    try:
        data = files.read_bytes(path)
    except (FileNotFoundError, NotADirectoryError):
        return
    decode = msgspec.json.Decoder(Line, strict=False).decode
    for text in data.splitlines():
        try:
            yield decode(text)
        except msgspec.DecodeError:  # empty, or cut short
            continue
