"""Rows as CSV, as JSON and as a table. What users wrote stays text in each."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from dist_runtime.sweep.status import display

_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_WIDEST = 60


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print CSV. A text that a spreadsheet would take for a formula gets an apostrophe before it."""
    columns = columns_of(rows)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    writer = csv.writer(sys.stdout)
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)


def print_json(value: object) -> None:
    """Print strict JSON, in which NaN and the infinities are texts."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=str)))


def print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    """Print aligned columns, without those that are empty. rich would take seconds for 1,000 rows."""
    columns = [[_text(name), *(_text(row.get(name)) for row in rows)] for name in columns_of(rows)]
    padded = []
    for cells in (cells for cells in columns if any(cells[1:])):
        width = max(map(cell_len, cells))
        padded.append([cell + " " * (width - cell_len(cell)) for cell in cells])
    print("\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True)))


def columns_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _csv_cell(value: object) -> object:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and (
        value.startswith(_STARTS_A_FORMULA) or value.lstrip().startswith(_STARTS_A_FORMULA)
    )
    return f"'{value}" if is_formula else value


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = (
        json.dumps(value, ensure_ascii=False)
        if isinstance(value, list | dict)
        else ""
        if value is None
        else str(value)
    )
    text = display.printable(text).replace("\n", " ")
    return text if len(text) <= _WIDEST or text.startswith(("/", "./")) else f"{text[: _WIDEST - 2]}.."
