"""How long calls say how far they are."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import Any

from trace_remote.errors import TraceError

type Progress = Callable[[str, int, int], None]
"""Called with the name of a step, how many of its items are done, and how many there are."""


def no_progress(name: str, done: int, total: int) -> None:
    pass


class Pace:
    """The time that a step has left, from its mean speed. Items differ in cost and end in bursts, so a recent speed
    would mislead."""

    def __init__(self, done: int) -> None:
        self._resumed_at = self._done = done
        self._started = self._advanced = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def update(self, done: int) -> None:
        if done > self._done:
            self._done, self._advanced = done, time.monotonic()

    def left(self, total: int) -> float | None:
        """In seconds; None until an item has been done."""
        if self._done == self._resumed_at:
            return None
        each, waiting = (self._advanced - self._started) / (self._done - self._resumed_at), total - self._done
        return max(each * waiting - (time.monotonic() - self._advanced), each * waiting / 2)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def as_progress(progress: Any, delay: float = 0) -> Progress:
    """True gives a bar for each step, and False or None nothing."""
    if callable(progress):
        return progress
    if progress not in (True, False, None):
        raise TraceError(f"progress is {progress!r:.60}: give True, or a function of (name, done, total).")
    return _Bars(delay) if progress else no_progress


class _Bars:
    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._bars: dict[str, Any] = {}

    def __call__(self, name: str, done: int, total: int) -> None:
        from tqdm.auto import tqdm

        if name not in self._bars:
            if done == total:  # nothing to wait for, or a step's end said again
                return
            self._bars[name] = tqdm(desc=name, total=total, initial=done, delay=self._delay, smoothing=0)
        bar = self._bars[name]
        bar.total = total
        bar.update(done - bar.n)
        if done == total:
            self._bars.pop(name).close()
