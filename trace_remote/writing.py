"""Write a file or a folder whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trace_remote.errors import TraceError, first_line

SCRATCH = ".writing-"


@contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """A name to write under, which no reader looks at; `publish` gives it its real one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=SCRATCH) as folder:
            yield Path(folder, path.name)
    except OSError as error:
        raise TraceError(
            f"Can't write {path} ({error.strerror or first_line(error)}): check its free space and permissions."
        ) from error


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
