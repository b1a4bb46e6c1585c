"""Names that follow from content. Stores, caches and seeds depend on them, so their values must never change."""

from __future__ import annotations

import hashlib
import json
from typing import Any


def content_id(content: Any, length: int = 16, *, sort_keys: bool = False) -> str:
    """The first hexadecimal digits, of 64 in all, of the SHA-256 of plain data written as JSON."""
    return hashlib.sha256(json.dumps(content, sort_keys=sort_keys).encode()).hexdigest()[:length]
