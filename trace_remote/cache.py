"""The user's cache: what is slow to get, and safe to delete."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from trace_remote.errors import TraceError, first_line


def cache_folder(*parts: str) -> Path:
    root = os.environ.get("TRACE_REMOTE_CACHE") or platformdirs.user_cache_dir("trace-remote")
    return Path(root).expanduser().joinpath(*parts)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write under, so that `path` is only ever whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as folder:
            scratch = Path(folder, path.name)
            yield scratch
            scratch.replace(path)
    except OSError as error:
        raise TraceError(
            f"Can't write {path} ({error.strerror or first_line(error)}): check its free space and permissions."
        ) from error
