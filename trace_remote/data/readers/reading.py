"""`read_facts` and `read_edits`: one reader for files, names, tables in memory and lists of records."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from trace_remote.data import bundled
from trace_remote.data.fact import Fact
from trace_remote.data.readers.building import Builder
from trace_remote.data.readers.cells import Cells, SeveralParts, parts_of
from trace_remote.data.readers.fields import Layout
from trace_remote.data.readers.floats import with_whole_numbers
from trace_remote.data.readers.published import PUBLISHED, download
from trace_remote.data.readers.records import ABSENT, FieldPath, path_of
from trace_remote.data.readers.shapes import rows_of
from trace_remote.data.readers.tables import Header, Row, numbered, read_rows, under_header
from trace_remote.data.request import EditRequest, with_paraphrases
from trace_remote.errors import TraceError

log = logging.getLogger(__name__)
Item = TypeVar("Item", bound=Fact)

MAX_ROWS = 1_000_000
NAMED_ROWS = 20


def read_facts(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    template: str | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> list[Fact]:
    """The facts in a file or a table. Of edit requests, it gives the true facts.

    Args:
        source: A JSON, JSON Lines, CSV or TSV file, which may be gzipped; an xlsx or Parquet file; "builtin",
            "known_1000" or "counterfact"; a DataFrame, a Hugging Face dataset or a list of dicts.
        columns: Your name for any field, or the path to a nested one, as in `{"prompt": "en.src"}`.
        template: The prompt for rows that have none, as in "The capital of {} is" or "[X] is sold by [Y] .".
        under: The path to the part of each record to read, such as a language.
        skip_bad: Name a bad row in a warning and go on, instead of stopping at it.
        sheet: Which sheet of a workbook, if several hold facts.

    >>> len(read_facts("builtin"))
    300
    """
    layout = Layout(columns, template, under)
    return _read(_open(source, bundled.FACTS, layout, "object", sheet), layout, Builder.fact, skip_bad)


def read_edits(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    template: str | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> list[EditRequest]:
    """The edit requests in a file or a table. The arguments are those of `read_facts`."""
    layout = Layout(columns, template, under)
    return _read(_open(source, bundled.EDITS, layout, "new", sheet), layout, Builder.request, skip_bad)


def read_paraphrases(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    template: str | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> list[EditRequest]:
    """The facts that have several wordings, each once. The arguments are those of `read_facts`."""
    layout = Layout(columns, template, under)
    facts = _read(_open(source, bundled.EDITS, layout, "object", sheet), layout, Builder.wordings, skip_bad)
    return with_paraphrases(facts)


@dataclass(frozen=True)
class _Source:
    where: str
    """What to call it in messages."""
    label: str
    """What to call it in results."""
    rows: Iterator[Row]
    under: FieldPath
    """What is left of the user's `under` for each row."""
    float_columns: set[str] = field(default_factory=set)


def _read(source: _Source, layout: Layout, build: Callable[[Builder, Cells], Item], skip_bad: bool) -> list[Item]:
    builder, where = Builder(source.label), source.where
    items: list[Item] = []
    bad: list[str] = []
    unseen, fields, count, read = dict(layout.columns), "", 0, set()

    def unseen_column() -> str:
        name, path = next(iter(unseen.items()))
        return f"It has no column {'.'.join(path)!r} for the {name} among its fields ({fields}): {layout.advice(name)}."

    for count, (place, row) in enumerate(source.rows, 1):
        if max(count, len(items)) > MAX_ROWS:
            raise TraceError(f"{where} has more than {MAX_ROWS:,} rows: split it, or keep the rows you need.")
        parts: list[Cells] = []
        try:
            if isinstance(row, TraceError):
                raise row
            parts = parts_of(row, layout, source.under)
            for cells in parts:
                if unseen:
                    unseen = {name: path for name, path in unseen.items() if cells.at(path) is ABSENT}
                    fields = cells.summary()
            items += [build(builder, cells) for cells in parts]
            if source.float_columns:
                read |= {name for cells in parts for name in cells.read}
        except SeveralParts as error:
            raise TraceError(f"{where}, {place}: {error}") from None
        except (TraceError, RecursionError) as error:
            cause = "It is nested too deeply: flatten it." if isinstance(error, RecursionError) else error
            bad.append(f"{where}, {place}: {unseen_column() if unseen and parts and not items else cause}")
            if not skip_bad:
                raise TraceError(f"{bad[0]} To go on without such rows, use --skip-bad (skip_bad=True).") from None
    if not items:
        raise TraceError(bad[0] if bad else f"{where} holds no facts: add rows with a prompt, a subject and an object.")
    if unseen:
        raise TraceError(f"{where}: {unseen_column()}")
    for name in sorted(source.float_columns):
        if not read.isdisjoint(path_of(name)):
            builder.note("'.0' is dropped from the whole numbers in {}, as pandas adds it where there is a gap.", name)
    for note in builder.notes(layout.template):
        log.warning("%s: %s", where, note)
    for problem in bad[:NAMED_ROWS]:
        log.warning("Skipped %s", problem)
    if bad:
        log.warning("Skipped %d of the %d rows of %s.", len(bad), count, where)
    return items


def _open(source: Any, builtin: Path, layout: Layout, answer: str, sheet: str | None) -> _Source:
    header = Header(functools.partial(layout.missing, answer=answer), layout.advice, sheet)
    if isinstance(source, str) and source in (bundled.BUILTIN, *PUBLISHED):
        return _open_file(download(source) if source in PUBLISHED else builtin, source, header, layout)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return _open_file(path, path.name, header, layout)
    where = f"The {type(source).__name__}"
    if hasattr(source, "itertuples"):
        table = source.reset_index(drop=not any(source.index.names), allow_duplicates=True)
        cells = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
        places = (f"index {label}" for label in source.index)
        rows = under_header(list(map(str, table.columns)), zip(places, map(list, cells), strict=True))
        return _Source(where, "", rows, layout.under)
    if isinstance(source, Mapping) and any(hasattr(split, "features") for split in source.values()):
        raise TraceError(
            f"{where} has the splits {', '.join(source)}: pass one, as in dataset[{next(iter(source))!r}]."
        )
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise TraceError(
            f"{where} is no source of facts: give a path, a name, a DataFrame, a dataset or a list of dicts."
        )
    return _Source(where, "", *_rows(source, layout))


def _open_file(path: Path, label: str, header: Header, layout: Layout) -> _Source:
    rows, under = _rows(read_rows(path, header), layout, are_numbered=True)
    float_columns: set[str] = set()
    rows = with_whole_numbers(rows, lambda: _rows(read_rows(path, header), layout, are_numbered=True)[0], float_columns)
    return _Source(str(path), label, rows, under, float_columns)


def _rows(content: Any, layout: Layout, are_numbered: bool = False) -> tuple[Iterator[Row], FieldPath]:
    if isinstance(content, Mapping):
        return rows_of(content, layout, layout.under)
    return content if are_numbered else numbered(content), layout.under
