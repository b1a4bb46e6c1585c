"""Checks of the values that users give."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from trace_remote.errors import TraceError


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise TraceError(f"{name} is {value!r}: choose from {', '.join(map(str, choices))}.")


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, Real | np.bool_) or value not in (0, 1):
        raise TraceError(f"{name} is {value!r:.60}: give True or False.")
    return bool(value)


def require_count(name: str, value: Any, most: int, least: int = 1) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise TraceError(f"{name} is {value!r}: give a whole number from {least} to {most:,}.")


def plain_numbers(settings: Any) -> None:
    """Turn a frozen dataclass's numpy scalars into Python's, which can be stored and sent."""
    for name, value in vars(settings).items():
        if isinstance(value, np.generic):
            object.__setattr__(settings, name, value.item())
