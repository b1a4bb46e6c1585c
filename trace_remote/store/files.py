"""Whether a stored file is whole, and which facts it holds. Needs no xarray, which is slow to import."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import netCDF4

from trace_remote.errors import TraceError

FORMAT_VERSION = 1


class DamagedFileError(TraceError):
    pass


def require_known_format(version: Any, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise TraceError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade trace-remote."
        )


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, TraceError):
        raise
    except (OSError, LookupError, ValueError, RuntimeError, AttributeError) as error:
        raise DamagedFileError(
            f"{path} is damaged: run the command that made it again, to recompute its facts."
        ) from error


def fact_ids(path: Path, group: str | None = None) -> list[str]:
    """Those of a file, or of one of its groups, once its format and its checksum have passed."""
    named = None if group else re.fullmatch(r"\w+-([0-9a-f]{16})", path.stem)
    with reading(path), netCDF4.Dataset(path) as file:
        stored = file[group] if group else file
        require_known_format(stored.format_version, path)
        if named and named[1] != checksum(path):
            raise ValueError("its checksum is wrong")
        return stored["prompt"][:].tolist()
