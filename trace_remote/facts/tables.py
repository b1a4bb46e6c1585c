"""Rows from the kinds of file that people keep facts in, each with the words to find it by."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO, TypeAlias

from trace_remote.errors import TraceError, first_line

MAX_FILE_BYTES = 2**29
Row: TypeAlias = tuple[str, Any]
"""Its place in the file, such as "line 3", and its content."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is not UTF-8 text: save it as UTF-8 (in Excel, as 'CSV UTF-8').") from error
    except OSError as error:
        raise TraceError(f"Can't read {path}: {error.strerror}. Check the path.") from error


def parse_json(text: str, where: str) -> Any:
    try:
        # Numbers stay as they were written: a subject of 1.10 is not 1.1.
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text.strip() else f"column {error.colno}"
        raise TraceError(f"{where} is not valid JSON: mend {place} ({error.msg}).") from error
    except RecursionError as error:
        raise TraceError(f"{where} is nested too deeply: give a flat list of records.") from error


def json_lines(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield f"line {number}", parse_json(line, f"{path}, line {number},")


def read_rows(path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row] | dict[str, Any]:
    """The file's rows, or its one JSON object. A table's header is its first row that satisfies `is_header`."""
    suffix = path.suffix.lower()
    if suffix not in (".json", ".jsonl", ".csv", ".tsv"):
        raise TraceError(f"Can't tell the format of {path}: use a .json, .jsonl, .csv or .tsv file, or 'builtin'.")
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise TraceError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MB: split it, or keep the rows you need.")
    if suffix == ".jsonl":
        return json_lines(path)
    with open_text(path) as file:
        text = file.read()
    if suffix != ".json":
        return _delimited_rows(text, path, is_header)
    content = parse_json(text, str(path))
    if isinstance(content, dict):
        return content
    return numbered(content if isinstance(content, list) else [content])


def numbered(records: Any) -> Iterator[Row]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _delimited_rows(text: str, path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])

    lines = list(io.StringIO(text, newline=""))
    # The delimiter is the one that yields a header, and anything above the header is a title.
    headers = (
        (start, mark) for start, line in enumerate(lines[:50]) for mark in ",;\t" if is_header(split(line, mark))
    )
    start, delimiter = next(headers, (None, ""))
    if start is None:
        raise TraceError(f"{path} has no header that names the prompt, the subject and the object: add one.")
    header = split(lines[start], delimiter)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            place = f"line {start + 1 + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise TraceError(
                    f"{path}, {place}, has more cells than the header: quote any that holds {delimiter!r}."
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield place, list(zip(header, cells, strict=False))
    except csv.Error as error:
        raise TraceError(
            f"{path}, line {start + 1 + reader.line_num}: {first_line(error)}. Check its quotes."
        ) from error
