"""The terminal: messages and progress bars, and what keeps users' text from acting on it."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    Task,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.segment import Segment
from rich.table import Table
from rich.text import Span, Text

from trace_remote.progress import Pace, duration

LOG_SECONDS = 30
"""How often progress is written where bars can't be redrawn, as in a log file."""
_UNITS = {"sweep": "trials", "training": "steps", "writing text": "samples"}

# All control characters but the tab and the line break; those that reorder or split a line; halves of surrogate pairs.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """With each control character written as Python would write it."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _make_printable(text: Text) -> Text:
    plain = text.plain
    if _CONTROL.search(plain):
        spans = [
            Span(len(printable(plain[:start])), len(printable(plain[:end])), style) for start, end, style in text.spans
        ]
        text.plain, text.spans = printable(plain), spans
    return text


class _Console(Console):
    """Shows users' text as text: never as markup, and never as a command to the terminal."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, stderr=stderr)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        if isinstance(renderable, Text):
            _make_printable(renderable)
        elif isinstance(renderable, Table):  # its cells are measured before they come here themselves
            for column in renderable.columns:
                for cell in (column.header, *column.cells):
                    if isinstance(cell, Text):
                        _make_printable(cell)
        return super().render(renderable, options)


out = _Console()
err = _Console(stderr=True)


def say(message: str) -> None:
    """One line, so that no text in it can pass for another message."""
    err.print(message.replace("\n", "\\n"), soft_wrap=True)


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
def hiding_warnings() -> Iterator[None]:
    logger = logging.getLogger("trace_remote")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


class _TimeLeft(ProgressColumn):
    def render(self, task: Task) -> Text:
        left = task.fields["pace"].left(task.total)
        return Text("" if left is None or task.finished else f"{duration(left)} left", style="progress.remaining")


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A callback that keeps one bar for each experiment."""
    bars = Progress(
        TextColumn("  {task.description:<12}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        _TimeLeft(),
        console=err,
        disable=not err.is_terminal,
        refresh_per_second=2,
    )
    tasks: dict[str, tuple[TaskID, Pace]] = {}
    logged = time.monotonic()

    def update(name: str, done: int, total: int) -> None:
        nonlocal logged
        if name not in tasks:
            pace = Pace(done)
            tasks[name] = (bars.add_task(name, total=total, completed=done, pace=pace), pace)
        task, pace = tasks[name]
        was_finished = next(each.finished for each in bars.tasks if each.id == task)
        pace.update(done)
        bars.update(task, completed=done, total=total)
        if err.is_terminal or was_finished:
            return
        if done == total:
            unit = "pairs" if name.startswith("pair_") else _UNITS.get(name, "facts")
            say(f"  {name}: {done} {unit} in {duration(pace.elapsed)}")
        elif (left := pace.left(total)) is not None and time.monotonic() - logged > LOG_SECONDS:
            say(f"  {name}: {done}/{total}, {duration(left)} left")
            logged = time.monotonic()

    with bars if err.is_terminal else nullcontext():
        yield update
