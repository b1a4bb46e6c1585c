"""A list of entries on which all the processes of a run agree, with no lock.

Entry number k is a folder. It is written under another name and then renamed, which fails if another process was first.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trace_remote.errors import require_known_format
from trace_remote.writing import publish, scratch_for

FORMAT_VERSION = 1
_FILE = "entry.json"


class Ledger:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._count = 0
        """Of the entries that have been read."""

    @property
    def _next(self) -> Path:
        return self._folder / f"{self._name}-{self._count}"

    def unread(self) -> Iterator[dict[str, Any]]:
        """In their order. Every process passes over a damaged one alike."""
        while self._next.exists():
            path = self._next / _FILE
            self._count += 1
            try:
                entry = json.loads(path.read_bytes())
                version = entry["format_version"]
            except OSError, ValueError, KeyError, TypeError:
                continue
            require_known_format(version, FORMAT_VERSION, path)
            yield entry

    def propose(self, entry: dict[str, Any]) -> None:
        """Add it, unless some entry is unread. Either way, `unread` then gives the one that holds."""
        with scratch_for(self._next) as scratch:
            scratch.mkdir()
            (scratch / _FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, **entry}))
            try:
                publish(scratch, self._next)
            except OSError:
                if not self._next.exists():
                    raise
