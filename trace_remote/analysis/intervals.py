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

_NOT_BY_FACT = ("prompt", "model", "n_layers", "metadata", "module", "layer", "head", "edge", "score")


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


def effect_bounds(score: str) -> Bounds:
    """The bounds of a difference between two values of a score."""
    return (-1, 1) if score == "probability" else UNBOUNDED


def along(dim: str, name: str, estimate: Callable[..., margins.Estimate], *arrays: xr.DataArray) -> xr.Dataset:
    """What a function of `margins` makes of the arrays over `dim`, as `name`, `low` and `high`."""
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
    return along(dim, name, functools.partial(margins.mean, level=level, bounds=bounds, is_score=is_score), values)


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
    return along(dim, name, functools.partial(margins.ratio, level=level, bounds=bounds), top, bottom)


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
    found = along(dim, name, estimate, *arrays)
    return found.assign({label: has.sum(dim).reset_coords(drop=True) for label, has in counted.items()})


def count_facts(values: xr.DataArray, *by: str) -> xr.DataArray:
    """How many facts have a value, for each label of the dimensions `by`."""
    counts = values.count("prompt")
    return counts.max([dim for dim in counts.dims if dim not in by])
