"""`read_pairs`: pairs of prompts, from every kind of source that facts come from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trace_remote.data import bundled
from trace_remote.data.pair import Pair
from trace_remote.data.prompts import find_whole
from trace_remote.data.readers.building import Builder
from trace_remote.data.readers.cells import Cells
from trace_remote.data.readers.fields import Naming, column_advice
from trace_remote.data.readers.published import PUBLISHED
from trace_remote.data.readers.reading import _open, _read
from trace_remote.data.readers.records import Record, _unpacked, is_blank, is_missing, path_of
from trace_remote.data.readers.rows import Row
from trace_remote.data.readers.values import answers_of, text_of
from trace_remote.errors import TraceError

NAMES = {
    "clean": ("clean", "clean_prompt", "prompt"),
    "corrupted": ("corrupted", "corrupted_prompt", "corrupt", "corrupt_prompt"),
    "answer": ("answer", "answers", "correct"),
    "foil": ("foil", "foils", "incorrect", "wrong_answer"),
    "labels": ("labels",),
    "space": ("space",),
}
"""The names under which each field is looked for."""
NEEDED = ("clean", "corrupted", "answer", "foil")
_LABEL_COLUMN = re.compile(r"(?i)\s*labels\.(.+)")
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class _PairNaming(Naming):
    def __init__(self, columns: Mapping[str, str] | None, under: str | None) -> None:
        super().__init__(None if isinstance(columns, Mapping) else columns, under=under)
        if unknown := sorted((columns or {}).keys() - NAMES.keys()):
            raise TraceError(f"There is no field {unknown[0]!r}: write FIELD=COLUMN, for any of {', '.join(NAMES)}.")
        self.columns = {field: path_of(name) for field, name in (columns or {}).items()}

    def names_in(self, record: Record, field: str) -> list[str]:
        field = "clean" if field in ("prompt", "subject") else field  # by these the shapes of files are told apart
        taken = {".".join(path) for path in self.columns.values()}
        usual = [name for name in NAMES.get(field, ()) if name not in taken]
        return [name for name in self.columns.get(field, ())[:1] or usual if name in record]

    def missing(self, header: list[str], answer: str) -> list[str]:
        steps = dict.fromkeys(step for name in header for step in path_of(name))
        return [] if self.under and self.under[0] in steps else [f for f in NEEDED if not self.names_in(steps, f)]

    def advice(self, field: str) -> str:
        return f"say which column holds it with {column_advice(field)}"


def read_pairs(
    source: Any,
    *,
    columns: Mapping[str, str] | None = None,
    under: str | None = None,
    skip_bad: bool = False,
    sheet: str | None = None,
) -> list[Pair]:
    """Read pairs of prompts from a file or a table.

    Each row needs the columns `clean`, `corrupted`, `answer` and `foil`. An answer or a foil may be a list. A row may
    also have `space`, and `labels`, as a dict or as one column for each label, such as `labels.subject`: see `Pair`.

    Args:
        source: A JSON, JSON Lines, CSV or TSV file, which may be gzipped; an xlsx or Parquet file; a DataFrame, a
            Hugging Face dataset or a list of dicts.
        columns: Your name for any field, or the path to a nested one, as in `{"foil": "wrong"}`.
        under: The path to the part of each record to read, such as a language.
        skip_bad: Name a bad row in a warning and go on, instead of stopping at it.
        sheet: Which sheet of a workbook to read, if several hold pairs.

    Returns:
        The pairs, in the order of the rows.

    Examples:
        >>> rows = [{"clean": "Paris is in", "corrupted": "Rome is in", "answer": "France", "foil": "Italy"}]
        >>> tr.read_pairs(rows)[0].foil
        'Italy'
    """
    if isinstance(source, str) and source in (bundled.BUILTIN, *PUBLISHED):
        raise TraceError(f"{source} holds facts: make pairs of them with --facts (tr.pairs_from_facts).")
    naming = _PairNaming(columns, under)
    opened = _open(source, Path(), naming, "answer", sheet)

    def build(builder: Builder, cells: Cells) -> Pair:
        found = {field: cells.find(field) for field in NAMES}
        if lacking := [field for field in NEEDED if found[field][1] is None]:
            raise cells.lacks(lacking[0])
        clean, corrupted = (text_of(f"{field} prompt", found[field][1]) for field in NEEDED[:2])
        answer, foil = (answers_of(field, *found[field]) for field in NEEDED[2:])
        labels, space = _labels(found["labels"][1], clean), _flag(found["space"][1])
        return Pair(clean, corrupted, answer, foil, labels=labels, space=space, source=opened.label)

    wanted = "pairs: add rows with a clean prompt, a corrupted one, an answer and a foil"
    return _read(replace(opened, rows=_with_labels_joined(opened.rows)), naming, build, skip_bad, wanted)


def _with_labels_joined(rows: Iterator[Row]) -> Iterator[Row]:
    """Columns such as `labels.IO` as one, before the names of columns lose their letter case."""
    for place, row in rows:
        items = list(row.items()) if isinstance(row, Mapping) else row
        if isinstance(items, list) and all(isinstance(item, tuple) for item in items):
            matches = [(_LABEL_COLUMN.fullmatch(str(name)), name, value) for name, value in items]
            if labels := {match[1]: value for match, _, value in matches if match}:
                row = [*((name, value) for match, name, value in matches if not match), ("labels", labels)]
        yield place, row


def _labels(value: Any, clean: str) -> dict[str, str | int]:
    value = {} if is_blank(value) else _unpacked(value)
    if not isinstance(value, Mapping):
        raise TraceError(f"""Its labels are {value!r:.60}: write them as in {{"name": "some words"}}.""")
    labels: dict[str, str | int] = {}
    for name, place in value.items():
        if is_missing(place):
            continue
        text = text_of(f"label {name}", place).strip()
        # A table does not tell a number from text.
        is_number = bool(re.fullmatch(r"-?\d+", text))
        if is_number and find_whole(text, clean):
            raise TraceError(
                f"Its label {name} is {text}, which could be a token's index or a word of the prompt: give the words "
                "up to the token that you mean."
            )
        labels[name] = int(text) if is_number else text
    return labels


def _flag(value: Any) -> bool:
    if value is None:
        return True
    if (written := str(value).strip().lower().removesuffix(".0")) not in _FLAGS:
        raise TraceError(f"Its space is {value!r:.60}: write true or false.")
    return _FLAGS[written]
