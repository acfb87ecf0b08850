"""What one rank's state was after each step of a `check_resume` run, as JSON lines."""

import contextlib
from pathlib import Path

from msgspec import Struct

from dist_runtime.system import files


class Step(Struct, frozen=True):
    """Checksums of the state after a step."""

    number: int
    state: dict[str, int] = {}  # by the path of each tensor and value
    random: int = 0  # of the global generators
    epoch: int | None = None
    is_past_the_end: bool = False  # the run was ended here, and had more to do


def append(path: Path, step: Step) -> None:
    """Add a step. Its line begins with the newline, which closes one that a kill has cut short."""
    with path.open("ab") as file:
        file.write(b"\n" + files.encode(step))


def read(path: Path) -> dict[int, Step]:
    """The steps by number. Of one that was done twice, the later counts."""
    steps = {}
    with contextlib.suppress(FileNotFoundError):
        for line in files.read_bytes(path).splitlines():
            with contextlib.suppress(ValueError):
                step = files.decode(line, Step)
                steps[step.number] = step
    return steps
