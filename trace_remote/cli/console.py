"""Messages and progress bars, on standard error."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

LOG_SECONDS = 30
"""How often progress is written where bars can't be redrawn, as in a log file."""

# Users' text is never read as markup.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def say(message: str) -> None:
    err.print(message, soft_wrap=True)


def fail(error: Exception) -> None:
    say(f"error: {error}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("note: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def showing_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("trace_remote"), _Handler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A callback that keeps one bar for each experiment."""
    bars = Progress(
        TextColumn("  {task.description:<12}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=err,
        disable=not err.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=3600,  # facts differ in cost, and one can take minutes
    )
    tasks: dict[str, tuple[TaskID, float, int]] = {}
    logged = time.monotonic()

    def update(name: str, done: int, total: int) -> None:
        nonlocal logged
        now = time.monotonic()
        if name not in tasks:
            tasks[name] = (bars.add_task(name, total=total, completed=done), now, done)
        task, started, resumed_at = tasks[name]
        was_finished = next(each.finished for each in bars.tasks if each.id == task)
        bars.update(task, completed=done, total=total)
        if err.is_terminal or was_finished:
            return
        if done == total:
            say(f"  {name}: {done} facts in {duration(now - started)}")
        elif done > resumed_at and now - logged > LOG_SECONDS:
            say(f"  {name}: {done}/{total}, {duration((now - started) * (total - done) / (done - resumed_at))} left")
            logged = now

    with bars if err.is_terminal else nullcontext():
        yield update


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
