"""The user's cache: what is slow to get, and safe to delete."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_folder(*parts: str) -> Path:
    root = os.environ.get("TRACE_REMOTE_CACHE") or platformdirs.user_cache_dir("trace-remote")
    return Path(root).expanduser().joinpath(*parts)
