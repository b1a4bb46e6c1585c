"""A row of any source of facts, and the header that names a table's cells."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trace_remote.data.readers.fields import label
from trace_remote.errors import TraceError

TITLE_ROWS = 50
type Row = tuple[str, Any]
"""Its place in the file, such as "line 3", and its content: a dict, (name, value) pairs, or the error that it is."""


@dataclass(frozen=True)
class Header:
    """How to know a table's header from the title above it."""

    missing: Callable[[list[str]], list[str]]
    """The needed fields that these cells do not name."""
    advice: Callable[[str], str]
    """How a user supplies such a field."""
    sheet: str | None = None

    def refusal(self, path: Path, candidates: Iterable[list[str]]) -> TraceError:
        """What the row that is most like a header lacks."""
        filled = ([cell.strip() for cell in cells if cell.strip()] for cells in candidates)
        best = min(filled, key=lambda cells: (len(self.missing(cells)), -len(cells)), default=[])
        missing, found = self.missing(best), f"{', '.join(best)!r:.300}"
        if missing == self.missing([]):
            return TraceError(
                f"{path} has no header that names its {', '.join(map(label, missing))} "
                f"(the likeliest row is {found}): add one, or {self.advice(missing[-1])}. If a column holds whole "
                "records, name it with --under NAME (under='NAME')."
            )
        return TraceError(
            f"{path} has no column for the {' or the '.join(map(label, missing))} among {found}: "
            f"{'; '.join(map(self.advice, missing))}."
        )


def numbered(records: Iterable[Any]) -> Iterator[Row]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def under_header(header: list[str], rows: Iterable[tuple[str, list[Any]]], overflow: str = "") -> Iterator[Row]:
    """Rows of cells as (name, value) pairs, without empty rows and repeats of the header."""
    for place, cells in rows:
        is_filled = [cell is not None and bool(str(cell).strip()) for cell in cells]
        if overflow and any(is_filled[len(header) :]):
            yield place, TraceError(overflow)
        elif any(is_filled) and ["" if cell is None else str(cell).lstrip("\ufeff") for cell in cells] != header:
            yield place, list(zip(header, cells, strict=False))
