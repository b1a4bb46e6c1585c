"""Which means over facts should not be taken at their word."""

from __future__ import annotations

import xarray as xr

from trace_remote.analysis.intervals import summarise
from trace_remote.analysis.margins import Bounds

FEW_FACTS = 10
"""With fewer, an interval can't be relied on."""


def summarise_with_doubts(values: xr.DataArray, name: str, bounds: Bounds) -> xr.Dataset:
    """`summarise`, and `without_largest`: the mean without the fact that pulls it furthest from zero."""
    return summarise(values, name, bounds=bounds).assign(without_largest=mean_without_largest(values))


def mean_without_largest(values: xr.DataArray) -> xr.DataArray:
    values = values.astype(float)
    total, others = values.sum("prompt"), values.count("prompt") - 1
    largest = values.max("prompt").where(total >= 0, values.min("prompt"))
    return (total - largest) / others.where(others > 0)


def rests_on_one_fact(summary: xr.Dataset, name: str) -> xr.DataArray:
    """Without its largest fact, the mean loses more than half, changes sign, or has no facts left."""
    mean = summary[name]
    return (abs(mean) > 0) & ~(summary.without_largest / mean.where(mean != 0) >= 0.5)


def may_be_zero(summary: xr.Dataset) -> xr.DataArray:
    return (summary.low <= 0) & (summary.high >= 0)
