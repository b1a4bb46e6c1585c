"""Keep glibc from handing each layer's activations back to the system, only to fault them in again for the next.

On a CPU those page faults cost up to a third of a trace.
"""

from __future__ import annotations

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from trace_remote.process import may_tune

SLACK_BYTES = 400 * 2**20
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


class Heap:
    def __init__(self) -> None:
        self._glibc = ctypes.CDLL(None) if may_tune() and platform.libc_ver()[0] == "glibc" else None
        self._process = psutil.Process()
        self._floor = self._process.memory_info().rss

    @contextmanager
    def retained(self) -> Iterator[None]:
        self._set({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**30})
        try:
            yield
        finally:
            # The values that glibc settles on by itself in a program that uses large arrays.
            self._set({_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 * 2**20, _TRIM_THRESHOLD: 64 * 2**20})

    def tidy(self, *_: object) -> None:
        """Give back the holes between live blocks, once they have added up. Call it between passes."""
        if self._glibc and self._process.memory_info().rss > self._floor + SLACK_BYTES:
            self._glibc.malloc_trim(0)
            self._floor = self._process.memory_info().rss

    def _set(self, options: dict[int, int]) -> None:
        if self._glibc:
            for option, value in options.items():
                self._glibc.mallopt(option, value)
