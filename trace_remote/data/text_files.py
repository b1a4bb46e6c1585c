"""Text from a file that may be gzipped, within limits of size."""

from __future__ import annotations

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trace_remote.errors import TraceError, first_line

MAX_FILE_BYTES = 2**28
MAX_LINE_CHARACTERS = 2**24


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_of(path: Path) -> str:
    """Its suffix, before any ".gz"."""
    suffix = (path.with_suffix("") if _is_gzipped(path) else path).suffix.lower()
    if _is_gzipped(path) and suffix in (".xlsx", ".parquet"):
        raise TraceError(f"{path} is gzipped, and only text is read so: unpack it.")
    return suffix


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is not UTF-8 text: save it as UTF-8 (in Excel, as 'CSV UTF-8').") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TraceError(f"{path} is not a whole gzip file ({first_line(error)}): fetch or pack it again.") from error
    except OSError as error:
        raise TraceError(f"Can't read {path}: {error.strerror or first_line(error)}. Check the path.") from error


def require_small(path: Path, remedy: str) -> None:
    """For a file that is to be held in memory."""
    with readable(path):
        if _is_gzipped(path):
            with gzip.open(path) as file:  # the size that it states wraps at 4 GB
                size, verb = file.seek(MAX_FILE_BYTES + 1), "unpacks to more"
        else:
            size, verb = path.stat().st_size, "is larger"
    if size > MAX_FILE_BYTES:
        raise TraceError(f"{path} {verb} than {MAX_FILE_BYTES // 2**20} MB: {remedy}.")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if _is_gzipped(path) else open
    with readable(path), opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        yield file


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise TraceError(
                    f"{path}, line {number}, is over {len(line):,} characters long: write a record a line."
                )
            if line.strip():
                yield number, line
