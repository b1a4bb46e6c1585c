"""How far a mean, a ratio of means or a difference of ratios may lie from the truth, in closed form.

Facts run along the last axis, and NaN is a fact without a value. benchmarks/coverage.py measures the coverage.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

Bounds = tuple[float, float]
UNBOUNDED = (-np.inf, np.inf)
ROUNDING = float(np.finfo(np.float32).eps)
"""Results are stored in float32, so no interval is narrower than this either way."""


class Estimate(NamedTuple):
    """A value, and the ends of its interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _centred(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, the mean, and each fact's distance from the mean, which is 0 for a fact without a value."""
    present = ~np.isnan(values)
    count = present.sum(-1)
    mean = np.where(present, values, 0).sum(-1, dtype=float) / count
    return count, mean, np.where(present, values - mean[..., None], 0)


def _covariance(first: np.ndarray, second: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Of two means, from their facts' distances."""
    return np.vecdot(first, second) / (count * (count - 1))


def _multipliers(distances: np.ndarray, count: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
    """How many standard errors the interval reaches down and up."""
    t = stdtrit(count - 1, (1 + level) / 2)
    squares = distances * distances
    skew = np.nan_to_num(np.vecdot(squares, distances) / squares.sum(-1) ** 1.5)
    down, up = (np.maximum(side * skew, 0) * t for side in (-1, 1))
    return t * (down + np.hypot(down, 1)), t * (up + np.hypot(up, 1))


def _estimate(value: np.ndarray, down: np.ndarray, up: np.ndarray, bounds: Bounds) -> Estimate:
    inside = np.clip(value, *bounds)
    floor = ROUNDING * np.maximum(abs(inside), 1)
    # A value beyond a bound keeps a part of its margin, as a likelihood ratio would give it.
    over, under = np.maximum(value - inside, 0), np.maximum(inside - value, 0)
    down, up = np.hypot(over, down) - over, np.hypot(under, up) - under
    low, high = inside - np.maximum(down, floor), inside + np.maximum(up, floor)
    return Estimate(inside, np.clip(low, *bounds), np.clip(high, *bounds))


@np.errstate(invalid="ignore", divide="ignore")
def mean(values: np.ndarray, *, level: float = 0.95, bounds: Bounds = UNBOUNDED, is_score: bool = False) -> Estimate:
    """The mean. A score is a quantity that any fact may take to one of its finite `bounds`."""
    count, value, distances = _centred(values)
    error = np.sqrt(_covariance(distances, distances, count))
    margins = [error * multiplier for multiplier in _multipliers(distances, count, level)]
    if is_score:
        unseen = 1 - (1 - level) ** (1 / count)  # the share of facts that a sample of this size can miss altogether
        margins = [
            np.maximum(margin, unseen * abs(bound - value)) if np.isfinite(bound) else margin
            for margin, bound in zip(margins, bounds, strict=True)
        ]
    return _estimate(value, margins[0], margins[1], bounds)


def _linearised(top: np.ndarray, bottom: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The count and the ratio; and each fact's residual and distance in the bottom, in units of the bottom's mean."""
    lacking = np.isnan(top + bottom)
    count, above, top = _centred(np.where(lacking, np.nan, top))
    _, below, bottom = _centred(np.where(lacking, np.nan, bottom))
    value = np.where(below != 0, above / below, np.nan)
    return count, value, (top - value[..., None] * bottom) / below[..., None], bottom / below[..., None]


@np.errstate(invalid="ignore", divide="ignore")
def ratio(top: np.ndarray, bottom: np.ndarray, *, level: float = 0.95, bounds: Bounds = UNBOUNDED) -> Estimate:
    """The ratio of two means, with Fieller's interval. A ratio beyond `bounds` is put at the bound."""
    count, value, residuals, distances = _linearised(top, bottom)
    own, shared = _covariance(residuals, residuals, count), _covariance(residuals, distances, count)
    below = _covariance(distances, distances, count)
    margins = []
    for side, multiplier in zip((-1, 1), _multipliers(residuals, count, level), strict=True):
        room = multiplier**-2.0 - below
        margin = (np.sqrt(shared**2 + room * own) - side * shared) / room
        margins.append(np.where(room <= 0, np.inf, margin))
    found = _estimate(value, margins[0], margins[1], bounds)
    return _widest_if_undefined(found, count > 1, bounds)


def _widest_if_undefined(found: Estimate, has_facts: np.ndarray, bounds: Bounds) -> Estimate:
    undefined = np.isnan(found.value) & has_facts
    return Estimate(found.value, np.where(undefined, bounds[0], found.low), np.where(undefined, bounds[1], found.high))


@np.errstate(invalid="ignore", divide="ignore")
def ratio_difference(
    first: tuple[np.ndarray, np.ndarray],
    second: tuple[np.ndarray, np.ndarray],
    *,
    level: float = 0.95,
    bounds: Bounds = UNBOUNDED,
) -> Estimate:
    """The first ratio less the second, whether they share all their facts, some or none. `bounds` are a ratio's."""
    one, other = (ratio(*pair, level=level, bounds=bounds) for pair in (first, second))
    counts, pulls = [], []
    for pair in (first, second):
        count, _, residuals, _ = _linearised(*pair)
        counts.append(count)
        pulls.append(residuals / np.sqrt(count * (count - 1))[..., None])
    apart = (pulls[0] ** 2 + pulls[1] ** 2).sum(-1)
    # What the shared facts move in both ratios cancels.
    kept = np.where(apart > 0, np.sqrt(((pulls[0] - pulls[1]) ** 2).sum(-1) / apart), 1).clip(min=ROUNDING)
    down = kept * np.hypot(one.value - one.low, other.high - other.value)
    up = kept * np.hypot(one.high - one.value, other.value - other.low)
    widest = (bounds[0] - bounds[1], bounds[1] - bounds[0])
    has_facts = np.minimum(*counts) > 1
    down, up = np.where(has_facts, down, np.nan), np.where(has_facts, up, np.nan)
    return _widest_if_undefined(_estimate(one.value - other.value, down, up, widest), has_facts, widest)
