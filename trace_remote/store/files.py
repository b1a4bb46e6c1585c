"""Whether a stored file is whole, and which facts it holds. Needs no xarray, which is slow to import."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import netCDF4

from trace_remote.errors import TraceError, first_line, require_known_format
from trace_remote.store.sharing import blame_missing_locks

FORMAT_VERSION = 1


class DamagedFileError(TraceError):
    pass


def stored_in(folder: Path) -> list[Path]:
    """A run's files, the merged ones first. Hidden ones are the system's, such as the `._*` that macOS adds."""
    try:
        paths = list(folder.iterdir())
    except FileNotFoundError, NotADirectoryError:
        return []
    except OSError as error:
        raise unreadable(folder, error) from error
    return sorted((path for path in paths if path.suffix == ".nc" and not path.name.startswith(".")), reverse=True)


def unreadable(path: Path, error: Exception) -> TraceError:
    remedy = "ask its owner to let you read it" if isinstance(error, PermissionError) else "mend that, and try again"
    return TraceError(f"Can't read {path} ({getattr(error, 'strerror', None) or first_line(error)}): {remedy}.")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@contextmanager
def reading(path: Path, is_intact: bool = False) -> Iterator[None]:
    """Tell damage, for which a file is set aside, from a failure of the system that may pass."""
    try:
        yield
    except FileNotFoundError, TraceError:
        raise
    except (OSError, LookupError, ValueError, RuntimeError, AttributeError) as error:
        blame_missing_locks(path)
        if is_intact or (isinstance(error, OSError) and (error.errno or 0) > 0):  # netCDF's own codes are negative
            raise unreadable(path, error) from error
        raise DamagedFileError(
            f"{path} is damaged: run the command that made it again, to recompute its facts."
        ) from error


def fact_ids(path: Path, group: str | None = None) -> list[str]:
    """Those of a file, or of one of its groups, once its format and its checksum have passed."""
    with reading(path):
        status = path.stat()
    return _fact_ids(path, group, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@functools.lru_cache(1024)
def _fact_ids(path: Path, group: str | None, version: tuple[int, ...]) -> list[str]:
    named = None if group else re.fullmatch(r"\w+-([0-9a-f]{16})", path.stem)
    with reading(path):
        is_intact = bool(named and named[1] == checksum(path))
    with reading(path, is_intact), netCDF4.Dataset(path) as file:
        stored = file[group] if group else file
        require_known_format(stored.format_version, FORMAT_VERSION, path)
        if named and not is_intact:
            raise ValueError("its checksum is wrong")
        return stored["prompt"][:].tolist()
