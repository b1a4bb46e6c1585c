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
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path.parent)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH) as folder:
            yield Path(folder, path.name)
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
