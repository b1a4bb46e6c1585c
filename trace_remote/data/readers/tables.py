"""Rows from the kinds of file that people keep facts in, each with the words to find it by."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trace_remote.data.readers.rows import TITLE_ROWS, Header, Row, numbered, under_header
from trace_remote.data.text_files import format_of, open_text, readable, require_small, text_lines
from trace_remote.errors import TraceError, first_line


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):  # the last would win in silence; a name with a space reads as the same field
        record = {}
        for name, value in pairs:
            record[f"{name} " if record.get(name, value) != value else name] = value
    return record


# Numbers stay as they were written: a subject of 1.10 is not 1.1.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_without_repeats)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text.strip() else f"column {error.colno}"
        remedy = "name it .jsonl if it has a record a line" if error.msg == "Extra data" else error.msg
        raise TraceError(f"It is not valid JSON: mend {place} ({remedy}).") from error
    except RecursionError as error:
        raise TraceError("It is nested too deeply: give a flat list of records.") from error


def json_lines(path: Path, header: Header | None = None) -> Iterator[Row]:
    for number, line in text_lines(path):
        try:
            yield f"line {number}", parse_json(line.lstrip("\ufeff"))  # files that were joined keep their marks
        except TraceError as error:
            if line.strip() == "[":
                raise TraceError(f"{path} is one JSON list, not a record a line: end its name in .json.") from None
            yield f"line {number}", error


def json_rows(path: Path, header: Header | None = None) -> Iterator[Row] | dict[str, Any]:
    with open_text(path) as file:
        text = file.read()
    try:
        content = parse_json(text)
    except TraceError as error:
        # pandas and Hugging Face datasets write JSON Lines under this name.
        if "(name it .jsonl" in str(error) and isinstance(next(json_lines(path))[1], dict):
            return json_lines(path)
        raise TraceError(f"{path}: {error}") from None
    return content if isinstance(content, dict) else numbered(content if isinstance(content, list) else [content])


def _delimited_rows(path: Path, header: Header) -> Iterator[Row]:
    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])

    with open_text(path) as file:
        lines = file.readlines()
    top = lines[:TITLE_ROWS]
    # The delimiter is the one that yields a header, and anything above the header is a title.
    candidates = {(start, mark): split(line, mark) for start, line in enumerate(top) for mark in ",;\t|"}
    found = (where for where, cells in candidates.items() if not header.missing(cells))
    start, delimiter = min(found, key=lambda where: (where[0], -len(candidates[where])), default=(0, ""))
    if not delimiter:
        raise header.refusal(path, candidates.values())
    names = split(top[start], delimiter)
    while not names[-1].strip():
        names.pop()
    overflow = f"It has more cells than the header: quote any that holds {delimiter!r}."
    at = start + 1
    while at < len(lines):
        place, rest = f"line {at + 1}", (lines[index] for index in range(at, len(lines)))
        # Read strictly, a quote that is never closed is an error; otherwise it would swallow the rows after it.
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, at = next(reader), at + reader.line_num
        except csv.Error as error:
            cells, at = _typed_cells(lines[at], delimiter), at + 1
            if not cells:
                yield (
                    place,
                    TraceError(f'Its quotes are unclear ({error}): quote the cell, and write "" for a quote in it.'),
                )
        yield from under_header(names, [(place, cells)], overflow)


def _typed_cells(line: str, delimiter: str) -> list[str]:
    """A line with spaces after a closing quote, or with a cell that only begins with a quotation; else nothing."""
    mark, cells, at = re.escape(delimiter), [], 0
    cell = re.compile(rf' *(?:"((?:[^"]|"")*+)" *|((?:[^"{mark}]|"[^"{mark}]*")*+)){mark}')
    line = line.rstrip("\r\n") + delimiter
    while found := cell.match(line, at):
        cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
        at = found.end()
    return cells if at == len(line) else []


def _workbook_rows(path: Path, header: Header) -> Iterator[Row]:
    from trace_remote.data.readers.workbooks import workbook_rows

    return workbook_rows(path, header)


def parquet_rows(path: Path, header: Header | None = None) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with readable(path), pyarrow.parquet.ParquetFile(path) as file:
            yield from numbered(record for batch in file.iter_batches(4096) for record in batch.to_pylist())
    except pyarrow.ArrowException as error:
        raise TraceError(f"{path} is not a whole Parquet file ({first_line(error)}): write it again.") from error


READERS: dict[str, Callable[[Path, Header], Iterator[Row] | dict[str, Any]]] = {
    ".json": json_rows,
    ".jsonl": json_lines,
    ".ndjson": json_lines,
    ".csv": _delimited_rows,
    ".tsv": _delimited_rows,
    ".txt": _delimited_rows,
    ".xlsx": _workbook_rows,
    ".parquet": parquet_rows,
}


def read_rows(path: Path, header: Header) -> Iterator[Row] | dict[str, Any]:
    """The file's rows, or its one JSON object."""
    if format_of(path) not in READERS:
        raise TraceError(f"Can't tell the format of {path}: use a {', '.join(READERS)} file, or 'builtin'.")
    require_small(path, "split it, or keep the rows you need")
    return READERS[format_of(path)](path, header)
