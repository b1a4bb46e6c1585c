"""Keep glibc from handing each layer's activations back to the system, only to fault them in again for the next.

On a CPU those page faults cost up to a third of a trace.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil

SLACK_BYTES = 400 * 2**20
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@contextmanager
def memory_retained() -> Iterator[Callable[[], None]]:
    """Gives a function to call between jobs, which returns the heap's holes once they have added up."""
    if _GLIBC is None:
        yield lambda: None
        return
    process = psutil.Process()
    floor = process.memory_info().rss

    def tidy() -> None:
        nonlocal floor
        if process.memory_info().rss > floor + SLACK_BYTES:
            _GLIBC.malloc_trim(0)
            floor = process.memory_info().rss

    _GLIBC.mallopt(_MMAP_MAX, 0)
    _GLIBC.mallopt(_TRIM_THRESHOLD, 2**30)
    try:
        yield tidy
    finally:
        # The values that glibc settles on by itself in a program that uses large arrays.
        _GLIBC.mallopt(_MMAP_MAX, 65536)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 64 * 2**20)
        tidy()
