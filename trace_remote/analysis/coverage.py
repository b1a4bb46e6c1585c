"""Which layers each cell of a result covers. A cell at one layer may have patched a window of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import xarray as xr

from trace_remote.analysis.inputs import settings_of
from trace_remote.analysis.intervals import by_model
from trace_remote.windows import window_at, window_size

COVERAGE = ("window", "first_layer", "last_layer")
"""How many layers a cell has where the model's ends don't cut it off; and the first and last that it really has."""


def coverage(results: xr.Dataset, setting: str) -> dict[str, xr.DataArray]:
    """`COVERAGE` of one model's results, whose run records its window under this name. A span starts at its cell."""
    if "layer" not in results.coords or (setting == "window" and "module" not in results.coords):
        return {}  # selected away with drop=True
    layers, layer = int(results.n_layers), results.layer.reset_coords(drop=True)
    size = xr.DataArray(window_size(settings_of(results).get(setting, 1), layers))
    if setting == "window":
        size = size.where(results.module.reset_coords(drop=True) != "hidden", 1)

    def ends(size: int, at: int) -> tuple[float, float]:
        start, stop = (at, min(layers, at + size)) if setting == "span" else window_at(at, size, layers)
        return (float(start), stop - 1.0) if at < layers else (np.nan, np.nan)

    first, last = xr.apply_ufunc(ends, size, layer, output_core_dims=[[], []], vectorize=True)
    return dict(zip(COVERAGE, (size, first, last), strict=True))


def by_model_with_coverage(
    summarise: Callable[[xr.Dataset], xr.Dataset], dataset: xr.Dataset, setting: str
) -> xr.Dataset:
    """`by_model`, with each model's `COVERAGE` as coordinates, which outlast arithmetic and selection."""
    found = by_model(lambda results: summarise(results).assign(coverage(results, setting)), dataset)
    return found.set_coords([name for name in COVERAGE if name in found])


def at_layer(values: xr.DataArray, layer: xr.DataArray) -> xr.DataArray:
    """Each profile's value at its own layer, or NaN where it has none."""
    values, layer = values.reset_coords(drop=True), layer.reset_coords(drop=True)
    return values.where(values.layer == layer).max("layer")
