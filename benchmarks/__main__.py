"""Measure the launcher beside its peers, and print the tables of docs/measurements.md."""

import argparse
import sys
import time

from benchmarks import goodput, inside, lifecycle, scale, search, slots, status, sweeps
from benchmarks.lab import start_lab
from benchmarks.rows import HEADER

_COMPARISONS = {
    "eight-ranks": lifecycle.eight_ranks,
    "one-rank": lifecycle.one_rank,
    "two-ranks": lifecycle.two_ranks,
    "lightning": lifecycle.under_lightning,
    "calls": inside.calls,
    "save": inside.save,
    "submit": sweeps.submit,
    "short-runs": sweeps.short_runs,
    "slots": slots.compare,
    "search": search.compare,
    "goodput": goodput.compare,
}
_TABLES = {"scale": scale.table, "status": status.table, "draw": search.draw_table}


def main() -> None:
    names = [*_COMPARISONS, *_TABLES]
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}; by default all")
    parser.add_argument("--runs", type=int, default=5, help="how many turns each contender gets (5)")
    options = parser.parse_args()
    if set(options.parts) - set(names) or options.runs < 1:
        parser.error(f"the parts are {', '.join(names)}, and --runs is 1 or more")
    chosen, started = options.parts or names, time.monotonic()
    if comparisons := [part for name, part in _COMPARISONS.items() if name in chosen]:
        print(HEADER, flush=True)
        with start_lab() as lab:
            for row in (row for part in comparisons for row in part(lab, options.runs)):
                print(row, flush=True)
    for table in (part for name, part in _TABLES.items() if name in chosen):
        print()
        for line in table():
            print(line, flush=True)
    print(f"That took {(time.monotonic() - started) / 60:.0f} minutes.", file=sys.stderr)


if __name__ == "__main__":
    main()
