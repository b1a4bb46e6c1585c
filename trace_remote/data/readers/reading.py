"""`read_facts` and `read_edits`: one reader for files, names, tables in memory and lists of records."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trace_remote.data import bundled
from trace_remote.data.fact import Fact
from trace_remote.data.readers.building import Builder
from trace_remote.data.readers.cells import Cells, SeveralParts, parts_of
from trace_remote.data.readers.fields import Naming
from trace_remote.data.readers.floats import with_whole_numbers
from trace_remote.data.readers.published import PUBLISHED, download
from trace_remote.data.readers.records import ABSENT, FieldPath, path_of
from trace_remote.data.readers.rows import Header, Row, numbered, under_header
from trace_remote.data.readers.shapes import rows_of
from trace_remote.data.readers.tables import read_rows
from trace_remote.data.request import EditRequest, with_paraphrases
from trace_remote.errors import TraceError

log = logging.getLogger(__name__)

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
    """Read facts from a file or a table.

    Each row needs a prompt, a subject and an object. From a file of edit requests you get the true facts.

    Args:
        source: A JSON, JSON Lines, CSV or TSV file, which may be gzipped; an xlsx or Parquet file; a DataFrame, a
            Hugging Face dataset or a list of dicts; or one of the names "builtin", "known_1000" and "counterfact".
        columns: Your name for any field, or the path to a nested one, as in `{"prompt": "en.src"}`.
        template: The prompt for rows that have none, as in "The capital of {} is" or "[X] is sold by [Y] .".
        under: The path to the part of each record to read, such as a language.
        skip_bad: Name a bad row in a warning and go on, instead of stopping at it.
        sheet: Which sheet of a workbook to read, if several hold facts.

    Returns:
        The facts, in the order of the rows.

    Examples:
        >>> len(tr.read_facts("builtin"))
        300
        >>> rows = [{"country": "Peru", "city": "Lima"}]
        >>> columns = {"subject": "country", "object": "city"}
        >>> tr.read_facts(rows, columns=columns, template="The capital of {} is")[0].text
        'The capital of Peru is Lima'
    """
    naming = Naming(columns, template, under)
    return _read(_open(source, bundled.FACTS, naming, "object", sheet), naming, Builder.fact, skip_bad)


def read_edits(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    template: str | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> list[EditRequest]:
    """Read edit requests from a file or a table.

    Each row needs a prompt, a subject and a new object. It may also have the old object, paraphrases, neighbours and
    generation prompts: see `EditRequest`.

    Args:
        source: A JSON, JSON Lines, CSV or TSV file, which may be gzipped; an xlsx or Parquet file; a DataFrame, a
            Hugging Face dataset or a list of dicts; or one of the names "builtin" and "counterfact".
        columns: Your name for any field, or the path to a nested one, as in `{"prompt": "en.src"}`.
        template: The prompt for rows that have none, as in "The capital of {} is" or "[X] is sold by [Y] .".
        under: The path to the part of each record to read, such as a language.
        skip_bad: Name a bad row in a warning and go on, instead of stopping at it.
        sheet: Which sheet of a workbook to read, if several hold facts.

    Returns:
        The requests, in the order of the rows.

    Examples:
        >>> rows = [{"prompt": "{} is in", "subject": "The Louvre", "old": "Paris", "new": "Rome"}]
        >>> [(request.old, request.object) for request in tr.read_edits(rows)]
        [('Paris', 'Rome')]
    """
    naming = Naming(columns, template, under)
    return _read(_open(source, bundled.EDITS, naming, "new", sheet), naming, Builder.request, skip_bad)


def read_paraphrases(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    template: str | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> list[EditRequest]:
    """Read the facts that have several wordings, for `consistency`.

    The wordings of a fact are its paraphrases, and any other rows with the same subject, relation and object.

    Args:
        source: A JSON, JSON Lines, CSV or TSV file, which may be gzipped; an xlsx or Parquet file; a DataFrame, a
            Hugging Face dataset or a list of dicts; or one of the names "builtin" and "counterfact".
        columns: Your name for any field, or the path to a nested one, as in `{"prompt": "en.src"}`.
        template: The prompt for rows that have none, as in "The capital of {} is" or "[X] is sold by [Y] .".
        under: The path to the part of each record to read, such as a language.
        skip_bad: Name a bad row in a warning and go on, instead of stopping at it.
        sheet: Which sheet of a workbook to read, if several hold facts.

    Returns:
        Each such fact once, as an `EditRequest` whose object is the true one and whose `paraphrases` are its other
        wordings.

    Examples:
        >>> rows = [{"prompt": prompt, "subject": "Lima", "object": "Peru"} for prompt in ("{} is in", "{} lies in")]
        >>> tr.read_paraphrases(rows)[0].paraphrases
        ('Lima lies in',)
    """
    naming = Naming(columns, template, under)
    facts = _read(_open(source, bundled.EDITS, naming, "object", sheet), naming, Builder.wordings, skip_bad)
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


def _read[Item](
    source: _Source,
    naming: Naming,
    build: Callable[[Builder, Cells], Item],
    skip_bad: bool,
    wanted: str = "facts: add rows with a prompt, a subject and an object",
) -> list[Item]:
    builder, where = Builder(source.label), source.where
    items: list[Item] = []
    bad: list[str] = []
    unseen, fields, count, read = dict(naming.columns), "", 0, set()

    def unseen_column() -> str:
        name, path = next(iter(unseen.items()))
        return f"It has no column {'.'.join(path)!r} for the {name} among its fields ({fields}): {naming.advice(name)}."

    for count, (place, row) in enumerate(source.rows, 1):
        if max(count, len(items)) > MAX_ROWS:
            raise TraceError(f"{where} has more than {MAX_ROWS:,} rows: split it, or keep the rows you need.")
        parts: list[Cells] = []
        try:
            if isinstance(row, TraceError):
                raise row
            parts = parts_of(row, naming, source.under)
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
        raise TraceError(bad[0] if bad else f"{where} holds no {wanted}.")
    if unseen:
        raise TraceError(f"{where}: {unseen_column()}")
    for name in sorted(source.float_columns):
        if not read.isdisjoint(path_of(name)):
            builder.note("'.0' is dropped from the whole numbers in {}, as pandas adds it where there is a gap.", name)
    for note in builder.notes(naming.template):
        log.warning("%s: %s", where, note)
    for problem in bad[:NAMED_ROWS]:
        log.warning("Skipped %s", problem)
    if bad:
        log.warning("Skipped %d of the %d rows of %s.", len(bad), count, where)
    return items


def _open(source: Any, builtin: Path, naming: Naming, answer: str, sheet: str | None) -> _Source:
    header = Header(functools.partial(naming.missing, answer=answer), naming.advice, sheet)
    if isinstance(source, str) and source in (bundled.BUILTIN, *PUBLISHED):
        return _open_file(download(source) if source in PUBLISHED else builtin, source, header, naming)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return _open_file(path, path.name, header, naming)
    where = f"The {type(source).__name__}"
    if hasattr(source, "itertuples"):
        table = source.reset_index(drop=not any(source.index.names), allow_duplicates=True)
        cells = table.astype(object).where(table.notna(), None).itertuples(index=False, name=None)
        places = (f"index {label}" for label in source.index)
        rows = under_header(list(map(str, table.columns)), zip(places, map(list, cells), strict=True))
        return _Source(where, "", rows, naming.under)
    if isinstance(source, Mapping) and any(hasattr(split, "features") for split in source.values()):
        raise TraceError(
            f"{where} has the splits {', '.join(source)}: pass one, as in dataset[{next(iter(source))!r}]."
        )
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise TraceError(
            f"{where} is no source of facts: give a path, a name, a DataFrame, a dataset or a list of dicts."
        )
    return _Source(where, "", *_rows(source, naming))


def _open_file(path: Path, label: str, header: Header, naming: Naming) -> _Source:
    rows, under = _rows(read_rows(path, header), naming, are_numbered=True)
    float_columns: set[str] = set()
    rows = with_whole_numbers(rows, lambda: _rows(read_rows(path, header), naming, are_numbered=True)[0], float_columns)
    return _Source(str(path), label, rows, under, float_columns)


def _rows(content: Any, naming: Naming, are_numbered: bool = False) -> tuple[Iterator[Row], FieldPath]:
    if isinstance(content, Mapping):
        return rows_of(content, naming, naming.under)
    return content if are_numbered else numbered(content), naming.under
