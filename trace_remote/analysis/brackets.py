"""A number with its interval, as text."""

from __future__ import annotations

import math
from typing import SupportsFloat

import numpy as np


def with_interval(value: SupportsFloat, low: SupportsFloat, high: SupportsFloat, digits: int = 1) -> str:
    """The ends are rounded outwards, so that no interval looks narrower than it is, or as if it had no width."""
    if math.isnan(float(value)):
        return "n/a"
    shown = f"{float(value):z.{digits}f}"
    if math.isnan(float(low)):
        return shown
    if math.isinf(float(low)) and math.isinf(float(high)):
        return f"{shown} [unbounded]"
    low, high = (round(float(end) * 10**digits, 9) for end in (low, high))
    return f"{shown} [{np.floor(low) / 10**digits:z.{digits}f}, {np.ceil(high) / 10**digits:z.{digits}f}]"
