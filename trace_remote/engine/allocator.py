"""Keep glibc from handing each layer's activations back to the system, only to fault them in again for the next.

On a CPU those page faults cost up to a third of a trace.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def memory_retained() -> Iterator[None]:
    if _GLIBC is None:
        yield
        return
    _GLIBC.mallopt(_MMAP_MAX, 0)
    _GLIBC.mallopt(_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        # The values that glibc settles on by itself in a program that uses large arrays.
        _GLIBC.mallopt(_MMAP_MAX, 65536)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 64 * 2**20)
