"""Rows from an Excel workbook."""

from __future__ import annotations

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from trace_remote.data.readers.rows import TITLE_ROWS, Header, Row, under_header
from trace_remote.data.text_files import MAX_FILE_BYTES, readable
from trace_remote.errors import TraceError, first_line

MAX_COLUMNS = 256


def workbook_rows(path: Path, header: Header) -> Iterator[Row]:
    """The rows of the one sheet that has the header."""
    try:
        with readable(path), zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise TraceError(f"{path} unpacks to more than {MAX_FILE_BYTES // 2**20} MB: keep the rows you need.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            yield from _table(path, book, header)
    except TraceError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise TraceError(
            f"{path} is not a workbook that can be read ({first_line(error)}): save it as .xlsx, with no password."
        ) from error


def _table(path: Path, book: Any, header: Header) -> Iterator[Row]:
    if header.sheet not in (None, *book.sheetnames):
        raise TraceError(f"{path} has no sheet {header.sheet!r}: choose from {', '.join(book.sheetnames)}.")
    tables, candidates = {}, []
    for sheet in book.worksheets:
        if sheet.title == header.sheet or (header.sheet is None and sheet.sheet_state == "visible"):
            rows = _cells(sheet)
            for _, cells in itertools.islice(rows, TITLE_ROWS):
                candidates.append(["" if cell is None else str(cell) for cell in cells])
                if not header.missing(candidates[-1]):
                    tables[sheet.title] = under_header(candidates[-1], rows)
                    break
    if not tables:
        raise header.refusal(path, candidates)
    if len(tables) > 1:
        raise TraceError(f"{path} has facts on several sheets: choose from {', '.join(tables)} with sheet= (--sheet).")
    return tables.popitem()[1]


def _cells(sheet: Any) -> Iterator[tuple[str, list[Any]]]:
    sheet.reset_dimensions()  # some programs state them wrongly
    for number, row in enumerate(sheet.iter_rows(), 1):
        yield f"sheet {sheet.title}, row {number}", [_value(cell) for cell in row[:MAX_COLUMNS]]


def _value(cell: Any) -> Any:
    """What the cell shows, or the reason why that can't be told."""
    if cell.data_type == "e":
        return TraceError(f"the error {cell.value}: mend its formula.")
    if isinstance(cell.value, str):
        return unescape(cell.value)
    if cell.data_type != "n" or cell.value is None or cell.number_format in ("General", "@"):
        return cell.value
    if digits := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format):
        return f"{cell.value:0{len(digits[0])}.{len(digits[1] or '')}f}"
    return TraceError(f"the number {cell.value} in the format {cell.number_format}: format it as text and retype it.")
