"""SLURM's commands for a supervisor in a container where they do not work: the batch script runs them for it.

A request is a file of NUL-ended words in a folder that only the user can enter. The answer is three files.
"""

import contextlib
import os
import shlex
import uuid
from collections.abc import Sequence
from pathlib import Path

from dist_runtime.scheduler.commands import SlurmError
from dist_runtime.system import backoff, files

_LONGEST_S = 300

STOP_LINES = ['kill -KILL "$dist_relay_pid"; wait "$dist_relay_pid" 2>/dev/null; rm -rf "$dist_relay"']


class NoAnswer(SlurmError):
    """The batch script has not run the command. Its node may be dead."""


class NotPassed(SlurmError):
    """The folder has refused the request. Its "Permission denied" is no refusal of SLURM's."""

    is_outage = True


def start_lines(prefix: Path) -> list[str]:
    """The lines of the batch script that start the relay."""
    return [
        f'dist_relay={shlex.quote(str(prefix))}"$dist_job"',
        'rm -rf "$dist_relay"; mkdir -m 700 "$dist_relay"',
        "(",
        "  trap '' TERM USR2",
        '  while [ -d "$dist_relay" ] && sleep 0.25; do for ask in "$dist_relay"/*.ask; do',
        '    [ -e "$ask" ] || continue',
        """    words=(); while IFS= read -r -d '' word; do words+=("$word"); done <"$ask"; rm "$ask\"""",
        "    case ${words[0]} in",
        '      squeue | sinfo | scontrol | sbatch | scancel) dist_slurm "${words[@]}" ;;',
        "      *) false ;;",
        '    esac >"$ask.out" 2>"$ask.err"',
        '    echo $? >"$ask.status"',
        "  done; done",
        ") &",
        "dist_relay_pid=$!",
    ]


def run(folder: Path, command: Sequence[str], timeout_s: float | None) -> str:
    """Have the relay run a command. Returns its output, or raises SlurmError."""
    ask = folder / f"{uuid.uuid4().hex}.ask"
    try:
        files.write_bytes(ask, b"".join(os.fsencode(word) + b"\0" for word in command))
    except OSError as error:
        raise NotPassed(f"{command[0]} cannot be passed to the batch script: {error}") from error
    answers = (_answer(ask, "status") for _ in backoff.tries(timeout_s or _LONGEST_S))
    if not (status := next(filter(None, answers), "")):
        with contextlib.suppress(OSError):
            ask.unlink()
        raise NoAnswer(f"{command[0]} does not work here, and the batch script did not run it for us")
    if status != "0":
        raise SlurmError(_answer(ask, "err") or f"{command[0]} exited with status {status}")
    return _answer(ask, "out")


def _answer(ask: Path, part: str) -> str:
    try:
        return files.read_bytes(Path(f"{ask}.{part}")).decode(errors="replace").strip()
    except OSError:
        return ""
