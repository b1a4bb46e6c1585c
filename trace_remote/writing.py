"""Write a file or a folder whole or not at all."""

from __future__ import annotations

import filecmp
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trace_remote.errors import TraceError, first_line

SCRATCH = ".trace-remote-writing-"
STALE_SECONDS = 86400
WAITS_FOR_READERS = (0.05, 0.2, 1.0)


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A name to write under, which no reader looks at; `publish` gives it its real one."""
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH) as folder:
            yield Path(folder, path.name)


def require_writable(path: Path) -> None:
    """Raise now what writing there would raise after the work. Nothing is left behind."""
    with _explained(path):
        path = path.absolute()
        folder = next(parent for parent in path.parents if parent.exists())
        with tempfile.TemporaryDirectory(dir=folder, prefix=SCRATCH) as scratch:
            trial = scratch / path.relative_to(folder)
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.write_bytes(b"0")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(
            f"Can't write {path} ({error.strerror or first_line(error)}): check its free space and permissions."
        ) from error


def _sweep(folder: Path) -> None:
    """Remove what killed processes left."""
    for scratch in folder.glob(f"{SCRATCH}*"):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > STALE_SECONDS:
                shutil.rmtree(scratch)


def publish(scratch: Path, path: Path) -> None:
    """A file takes the place of any other. A folder takes that of an empty one only."""
    if scratch.is_dir():
        with suppress(FileNotFoundError):
            path.rmdir()  # Windows renames nothing onto a folder
        scratch.replace(path)
        return
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    # Windows replaces no file that is open.
    for seconds in (*WAITS_FOR_READERS, 0):
        try:
            scratch.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) is None or not path.is_file():
                raise
        if filecmp.cmp(scratch, path, shallow=False):
            return
        time.sleep(seconds)
    raise TraceError(f"Can't replace {path}, which is open or read-only: close what reads it, or choose another name.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    with scratch_for(path) as scratch:
        yield scratch
        publish(scratch, path)
