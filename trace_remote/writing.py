"""Write a file or a folder whole or not at all."""

from __future__ import annotations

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
    if scratch.is_file():
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
    scratch.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    with scratch_for(path) as scratch:
        yield scratch
        publish(scratch, path)
