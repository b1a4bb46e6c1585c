"""Whole numbers that pandas wrote as floats, as it does in any column that has a gap."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trace_remote.data.readers.records import is_missing
from trace_remote.data.readers.rows import Row

_WHOLE_FLOAT = re.compile(r"-?\d+\.0")


def with_whole_numbers(rows: Iterator[Row], read_again: Callable[[], Iterator[Row]], mended: set[str]) -> Iterator[Row]:
    """The rows, with "1976" for "1976.0" in such columns, whose names are added to `mended`.

    Only the whole column tells such a number from a version like "2.0", so a file that has one is read twice.
    """

    @functools.cache
    def columns() -> set[str]:
        total, whole, other = 0, Counter[str](), set()
        for _, row in read_again():
            total += 1
            for name, value in _cells(row):
                if _is_whole_float(value):
                    whole[name] += 1
                elif not is_missing(value):
                    other.add(name)
        return {name for name, count in whole.items() if count < total and name not in other}

    for place, row in rows:
        if names := {name for name, value in _cells(row) if _is_whole_float(value) and name in columns()}:
            mended |= names
            cells = [
                (name, value[:-2] if name in names and _is_whole_float(value) else value) for name, value in _cells(row)
            ]
            row = dict(cells) if isinstance(row, Mapping) else cells
        yield place, row


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, str) and value.endswith(".0") and bool(_WHOLE_FLOAT.fullmatch(value))


def _cells(row: Any) -> list[tuple[str, Any]]:
    if isinstance(row, Mapping):
        return list(row.items())
    return [cell for cell in row if isinstance(cell, tuple)] if isinstance(row, list) else []
