"""SLURM's compressed notations: `node[01-03,07]` and `2(x3),1`."""

import contextlib
import re
from pathlib import Path

MAX_HOSTS = 100_000

_ENTRY = r"(?:[\w.-]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def expand_hosts(hostlist: str) -> list[str]:
    """The distinct names in a host list, in order. Raises ValueError on a malformed or huge one."""
    if re.sub(_ENTRY, "", hostlist).strip(", \t\n"):
        raise ValueError("it is not a list of host names such as node01,node[03-05]")
    hosts: list[str] = []
    for entry in re.findall(_ENTRY, hostlist):
        names = [""]
        for position, part in enumerate(re.split(r"[\[\]]", entry)):
            pieces = expand_numbers(part) if position % 2 else [part]
            _check_size(len(hosts) + len(names) * len(pieces))
            names = [name + piece for name in names for piece in pieces]
        hosts += names
    return list(dict.fromkeys(hosts))


def inline_file(hostlist: str) -> str:
    """The host list in a file, if this is the path of one that can be read. Otherwise the text itself."""
    if "/" in hostlist:
        with contextlib.suppress(OSError):
            return ",".join(re.findall(_ENTRY, re.sub("#.*", "", Path(hostlist).read_text(errors="replace"))))
    return hostlist


def expand_counts(counts: str) -> list[int]:
    """The number of tasks on each node."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeat in groups for _ in range(int(repeat or 1))]


def expand_numbers(ranges: str) -> list[str]:
    """The numbers in a list such as `01-03,07`."""
    numbers: list[str] = []
    for span in ranges.split(","):
        low, _, high = span.partition("-")
        first, last = int(low), int(high or low)
        if last < first:
            raise ValueError(f"the range {span} runs backwards")
        _check_size(len(numbers) + last - first + 1)
        numbers += [str(number).zfill(len(low)) for number in range(first, last + 1)]
    return numbers


def _check_size(count: int) -> None:
    if count > MAX_HOSTS:
        raise ValueError(f"it names more than {MAX_HOSTS:,} hosts")
