"""How far a mean, or a number made of means, may lie from the truth. Nothing is drawn at random.

Facts run along the last axis, and NaN is a fact without a value. docs/results.md explains the methods, and
benchmarks/coverage.py measures their coverage.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

Bounds = tuple[float, float]
Ratio = tuple[np.ndarray, np.ndarray]
UNBOUNDED = (-np.inf, np.inf)
ROUNDING = float(np.finfo(np.float32).eps)
"""No margin is less than this, which is the rounding of a probability near 1 in a stored result."""

# Chosen by simulation, on made-up populations and on the facts of gpt2.
_WIDENING = 4
_MOST_LEAN = 1.15

_HALVINGS = 16


class Estimate(NamedTuple):
    """A value, and the ends of its interval."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _centred(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count, the mean, and each fact's distance from the mean, which is 0 for a fact without a value."""
    present = ~np.isnan(values)
    count = present.sum(-1)
    average = values.sum(-1, dtype=float, where=present) / count
    return count, average, np.where(present, values - average[..., None], 0)


def _margins(values: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, and its margins down and up: Student's, widened as far as a few facts hold the variance."""
    count, average, distances = _centred(values)
    squares = distances * distances
    second, third, fourth = squares.sum(-1), np.vecdot(squares, distances), np.vecdot(squares, squares)
    student = stdtrit(count - 1, (1 + level) / 2) * np.sqrt(second / (count * (count - 1)))
    # 1 if one fact holds all the variance, and 3 / count for normal values. Larger facts may then be yet unseen.
    concentration = np.nan_to_num(fourth / second**2)
    # The skew tells on which side they lie, but only where the facts agree in sign.
    skew = np.nan_to_num(third / np.sqrt(second * fourth))
    agreement = np.nan_to_num(count * average / np.nansum(abs(values), -1, dtype=float))
    lean = agreement**4 * np.clip(2 * skew, -_MOST_LEAN, _MOST_LEAN)
    widening = _WIDENING * concentration**1.5
    return average, student * (1 + widening * (1 - lean)), student * (1 + widening * (1 + lean))


def _score_margins(values: np.ndarray, level: float, bounds: Bounds) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Gaffke's bound: each end adds a fact at its bound, and weighs the facts at random. A beta fits the result."""
    count, average, distances = _centred(values)
    least, most = bounds[0], bounds[1] if np.isfinite(bounds[1]) else np.fmax.reduce(values, -1)
    span = np.maximum(most - least, ROUNDING)
    found = []
    for gap in (average - least, most - average):
        room = np.clip(gap / span, 0, 1)
        left = room * count / (count + 1)
        variance = (np.vecdot(distances, distances) / span**2 + room * left) / ((count + 1) * (count + 2))
        size = left * (1 - left) / variance - 1
        end = np.where(room > 0, betaincinv(left * size, (1 - left) * size, (1 - level) / 2), 0)
        found.append(np.where(count > 1, span * (room - end), np.nan))
    return average, found[0], found[1]


def _within(value: np.ndarray, down: np.ndarray, up: np.ndarray, bounds: Bounds) -> Estimate:
    floor = ROUNDING * np.maximum(abs(value), 1)
    low, high = value - np.maximum(down, floor), value + np.maximum(up, floor)
    return Estimate(
        value, np.maximum(low, np.minimum(bounds[0], value)), np.minimum(high, np.maximum(bounds[1], value))
    )


def _widest_if_undefined(found: Estimate, count: np.ndarray, bounds: Bounds) -> Estimate:
    ends = (
        np.where(count > 1, np.where(np.isnan(found.value), bound, end), np.nan)
        for bound, end in zip(bounds, found[1:], strict=True)
    )
    return Estimate(found.value, *ends)


@np.errstate(invalid="ignore", divide="ignore")
def mean(values: np.ndarray, *, level: float = 0.95, bounds: Bounds = UNBOUNDED, is_score: bool = False) -> Estimate:
    """The mean. A score is a quantity that any fact may take to its `bounds`, of which the lower must be finite."""
    return _within(*(_score_margins(values, level, bounds) if is_score else _margins(values, level)), bounds)


def _scaled(top: np.ndarray, bottom: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The count and the ratio; then each fact's residual, and its bottom, in units of the bottom's mean."""
    bottom = np.where(np.isnan(top), np.nan, bottom)
    count, unit, _ = _centred(bottom)
    unit = np.where(unit != 0, unit, np.nan)[..., None]
    top, bottom = top / unit, bottom / unit
    value = _centred(top + 0 * bottom)[1]
    return count, value, top - value[..., None] * bottom, bottom


def _reach(residuals: np.ndarray, bottom: np.ndarray, level: float) -> np.ndarray:
    """The step up from the ratio at which the mean of `top - ratio * bottom` can be told from 0."""
    scale = _margins(residuals, level)[2]
    inside, outside = np.zeros_like(scale), np.full_like(scale, np.pi / 2)  # angles, so that the search has an end
    for _ in range(_HALVINGS):
        middle = (inside + outside) / 2
        average, _, up = _margins(residuals - (scale * np.tan(middle))[..., None] * bottom, level)
        inside, outside = np.where(average + up < 0, (inside, middle), (middle, outside))
    return scale * np.tan(outside)


@np.errstate(invalid="ignore", divide="ignore")
def ratio(top: np.ndarray, bottom: np.ndarray, *, level: float = 0.95, bounds: Bounds = UNBOUNDED) -> Estimate:
    """The ratio of two means, by Fieller's method with the margins of `mean`. One beyond `bounds` is put at them."""
    count, value, residuals, bottom = _scaled(top, bottom)
    is_clear = _margins(bottom, level)[1] < 1
    down, up = (np.where(is_clear, _reach(side * residuals, bottom, level), np.inf) for side in (-1, 1))
    return _widest_if_undefined(_within(np.clip(value, *bounds), down, up, bounds), count, bounds)


@np.errstate(invalid="ignore", divide="ignore")
def ratio_difference(first: Ratio, second: Ratio, *, level: float = 0.95, bounds: Bounds = UNBOUNDED) -> Estimate:
    """The first ratio less the second, whether they share all their facts, some or none. `bounds` are a ratio's."""
    one, other = (ratio(*pair, level=level, bounds=bounds) for pair in (first, second))
    counts, pulls = [], []
    for pair in (first, second):
        count, _, residuals, _ = _scaled(*pair)
        counts.append(count)
        pulls.append(np.nan_to_num(residuals) / np.sqrt(count * (count - 1))[..., None])
    # What the shared facts move in both ratios cancels, unless a bound holds one still or leaves it open.
    kept = np.sqrt(((pulls[0] - pulls[1]) ** 2).sum(-1) / (pulls[0] ** 2 + pulls[1] ** 2).sum(-1))
    for side in (one, other):
        is_held = np.isclose(side.value, bounds[0]) | np.isclose(side.value, bounds[1])
        kept = np.where(is_held | np.isnan(kept) | ((side.low == bounds[0]) & (side.high == bounds[1])), 1, kept)
    value = one.value - other.value
    down = np.hypot(one.value - one.low, other.high - other.value)
    up = np.hypot(one.high - one.value, other.value - other.low)
    # If the true ratios may be at a bound, it may take any part of their difference away.
    at_stake = value * ((np.minimum(one.low, other.low) == bounds[0]) | (np.maximum(one.high, other.high) == bounds[1]))
    down, up = np.maximum(kept * down, np.minimum(down, at_stake)), np.maximum(kept * up, np.minimum(up, -at_stake))
    widest = (bounds[0] - bounds[1], bounds[1] - bounds[0])
    return _widest_if_undefined(_within(value, down, up, widest), np.minimum(*counts), widest)


@np.errstate(invalid="ignore", divide="ignore")
def harmonic_mean(*scores: np.ndarray, level: float = 0.95) -> Estimate:
    """The harmonic mean of the means of several scores, each from 0 to 100, which may be of the same facts."""
    values = np.stack(scores, -2)
    parts = mean(values, level=level, bounds=(0, 100), is_score=True)
    distances = _centred(values)[2]
    directions = np.nan_to_num(distances / np.linalg.norm(distances, axis=-1, keepdims=True))
    correlations = np.maximum(directions @ directions.mT, np.eye(len(scores)))
    total = (1 / parts.value).sum(-1)
    ends = []
    for end, side in ((parts.low, 1), (parts.high, -1)):
        steps = abs(1 / end - 1 / parts.value)
        step = np.sqrt(np.einsum("...i,...ij,...j", steps, correlations, steps))
        # A score of 0 has no reciprocal: there, all the scores go to their ends at once.
        ends.append(len(scores) / np.where(np.isfinite(step), total + side * step, (1 / end).sum(-1)))
    return Estimate(len(scores) / total, ends[0], np.minimum(ends[1], 100))
