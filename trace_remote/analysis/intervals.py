"""Means over facts, and ratios of means, with their intervals."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis import margins
from trace_remote.analysis.copies import has_copies, without_copies
from trace_remote.analysis.margins import UNBOUNDED, Bounds
from trace_remote.errors import TraceError

RESAMPLES = 1000
_NOT_BY_FACT = ("prompt", "model", "n_layers", "metadata", "module", "layer", "head", "edge", "score")
TAILS = (0.025, 0.975)


def each_model(dataset: xr.Dataset) -> Iterator[xr.Dataset]:
    """One model at a time, with each fact once, and without the facts and padding that only other models have."""
    for index in range(dataset.sizes.get("model", 1)):
        single = dataset.isel(model=index, missing_dims="ignore")
        if "prompt" not in single.dims:
            labels = [name for name, values in single.coords.items() if not values.dims and name not in _NOT_BY_FACT]
            single = single.expand_dims("prompt")
            single = single.assign_coords({name: single[name].expand_dims("prompt") for name in labels})
        lengths = single.n_tokens.values
        was_run = ~np.isnan(lengths)
        if was_run.any():
            single = without_copies(single if was_run.all() else single.isel(prompt=was_run))
            longest = np.nanmax(lengths)
            yield single.isel(position=single.position.values < longest) if "position" in single.dims else single


def by_model(function: Callable[[xr.Dataset], Any], dataset: xr.Dataset) -> Any:
    """`function` of each model's own data, along `model` if the dataset has that dimension."""
    results = [function(single) for single in each_model(dataset)]
    if not results:
        raise TraceError("The dataset holds no facts: select fewer coordinates, or other ones.")
    if "model" not in dataset.dims:
        return results[0]
    return xr.concat(results, "model", data_vars="all", coords="different", compat="equals", join="outer")


def by_fact(function: Callable[[xr.Dataset], Any], dataset: xr.Dataset) -> Any:
    """`function` of the whole dataset, which stays lazy; or of each model's own data, if a fact stands twice in it."""
    if not has_copies(dataset):
        return function(dataset)
    found = by_model(
        lambda single: function(single).reset_coords(drop=True).assign_coords(model=single.model.item()), dataset
    )
    labels = dataset.sel({dim: found[dim] for dim in found.dims}).coords
    return found.assign_coords({name: label for name, label in labels.items() if set(label.dims) <= set(found.dims)})


@functools.lru_cache(4)
def resampling_weights(count: int) -> np.ndarray:
    """(resample, value): how often each is drawn."""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES).astype(float)


def resampled_means(values: xr.DataArray, dim: str = "prompt") -> xr.DataArray:
    """The mean over `dim` in each of a fixed set of resamples, ignoring NaN. Equal labels get equal resamples."""
    values = values.sortby(dim).transpose(dim, ...)
    count = values.sizes[dim]
    draws = resampling_weights(count)
    flat = values.values.reshape(count, -1).astype(float)
    with np.errstate(invalid="ignore"):
        means = (draws @ np.nan_to_num(flat)) / (draws @ ~np.isnan(flat))
    return (
        values.isel({dim: 0}, drop=True).expand_dims(resample=RESAMPLES).copy(data=means.reshape(-1, *values.shape[1:]))
    )


def interval(resampled: xr.DataArray) -> dict[str, xr.DataArray]:
    """The central 95% of the resamples that have a value."""
    ordered = np.sort(resampled.transpose("resample", ...).values, axis=0)  # NaN goes last
    last = np.maximum(np.isfinite(ordered).sum(0, keepdims=True) - 1, 0)
    like = resampled.isel(resample=0, drop=True)
    low, high = (np.take_along_axis(ordered, np.rint(last * tail).astype(int), 0)[0] for tail in TAILS)
    return {"low": like.copy(data=low), "high": like.copy(data=high)}


def _along(dim: str, name: str, estimate: Callable[..., margins.Estimate], *arrays: xr.DataArray) -> xr.Dataset:
    found = xr.apply_ufunc(
        lambda *values: tuple(estimate(*np.broadcast_arrays(*values))),
        *(array.compute() for array in arrays),
        input_core_dims=[[dim]] * len(arrays),
        output_core_dims=[[]] * 3,
        join="outer",
        keep_attrs=False,
    )
    return xr.Dataset(dict(zip((name, "low", "high"), found, strict=True)))


def summarise(
    values: xr.DataArray,
    name: str,
    dim: str = "prompt",
    *,
    level: float = 0.95,
    bounds: Bounds = UNBOUNDED,
    is_score: bool = False,
) -> xr.Dataset:
    """The mean over `dim`, called `name`, with its interval `low` to `high`. One value alone has no interval.

    The interval stays within `bounds`. With `is_score`, it allows for facts at the bounds even if it has seen none.
    """
    return _along(dim, name, functools.partial(margins.mean, level=level, bounds=bounds, is_score=is_score), values)


def summarise_ratio(
    top: xr.DataArray,
    bottom: xr.DataArray,
    name: str,
    dim: str = "prompt",
    *,
    level: float = 0.95,
    bounds: Bounds = UNBOUNDED,
) -> xr.Dataset:
    """The mean of `top` divided by that of `bottom`, over the facts that have both, with its interval.

    The interval is infinite where the bottom can't be told from 0. The ratio and its interval are held to `bounds`.
    """
    return _along(dim, name, functools.partial(margins.ratio, level=level, bounds=bounds), top, bottom)


def summarise_ratio_difference(
    first: tuple[xr.DataArray, xr.DataArray],
    second: tuple[xr.DataArray, xr.DataArray],
    name: str,
    dim: str = "prompt",
    *,
    level: float = 0.95,
    bounds: Bounds = UNBOUNDED,
) -> xr.Dataset:
    """The `summarise_ratio` of the first (top, bottom) less that of the second, each over its own facts.

    They may share all their facts, some or none: `n_first`, `n_second` and `n_shared` count them. `bounds` are those
    of each ratio.
    """

    def estimate(*values: np.ndarray) -> margins.Estimate:
        return margins.ratio_difference((values[0], values[1]), (values[2], values[3]), level=level, bounds=bounds)

    arrays = xr.align(*first, *second, join="outer")
    in_first, in_second = xr.broadcast((arrays[0] + arrays[1]).notnull(), (arrays[2] + arrays[3]).notnull())
    counted = {"n_first": in_first, "n_second": in_second, "n_shared": in_first & in_second}
    found = _along(dim, name, estimate, *arrays)
    return found.assign({label: has.sum(dim).reset_coords(drop=True) for label, has in counted.items()})


def count_facts(values: xr.DataArray, *by: str) -> xr.DataArray:
    """How many facts have a value, for each label of the dimensions `by`."""
    counts = values.count("prompt")
    return counts.max([dim for dim in counts.dims if dim not in by])
