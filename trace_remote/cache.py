"""The user's cache: what is slow to get, and safe to delete."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import platformdirs

from trace_remote.errors import TraceError
from trace_remote.writing import replacing


def cache_folder(*parts: str) -> Path:
    root = os.environ.get("TRACE_REMOTE_CACHE") or platformdirs.user_cache_dir("trace-remote")
    return Path(root).expanduser().joinpath(*parts)


def cached_json(path: Path, compute: Callable[[], Any], optional: bool = False) -> Any:
    """Plain data, computed once. If that is `optional`, a cache that can't be written is no error."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    with suppress(TraceError) if optional else nullcontext(), replacing(path) as scratch:
        scratch.write_text(json.dumps(value))
    return value
