"""The coordinates that all results have, and how single facts and whole files become one Dataset."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.errors import TraceError
from trace_remote.store.checks import require_fit
from trace_remote.store.padding import padded

type Record = dict[str, Any]
"""One fact's values, by variable."""
type Dims = Mapping[str, tuple[str, ...]]
"""By variable, its dimensions after `model` and `prompt`. Single values need no entry."""

PROVENANCE = ("revision", "versions", "devices", "path", "server_versions", "sandboxed", "noise_std")
"""What may differ, if only by rounding, between the metadata of one run's parts."""
FACT_COORDINATES = ("text", "subject", "object", "relation", "source")
"""On `prompt` alone."""
TOKEN_COORDINATES = {"tokens": ("position",), "n_tokens": (), "subject_start": (), "subject_end": ()}
"""On `model` and `prompt`, and then on these."""


def assemble(
    records: dict[str, Record], dims: Dims, model: Record, attrs: dict[str, Any], named: Record | None = None
) -> xr.Dataset:
    """One model's dataset, from its records by fact id. `model` holds its name and its other coordinates.

    A dimension is numbered, unless `named` has labels for it.
    """
    rows, dims, named = list(records.values()), {**dims, **TOKEN_COORDINATES}, named or {}
    require_fit(rows, dims, named, ("prompt", *model))
    variables = {
        name: (("model", "prompt", *dims.get(name, ())), _stack([row[name] for row in rows])[None])
        for name in rows[0]
        if name not in FACT_COORDINATES
    }
    coords: dict[str, Any] = {name: variables.pop(name) for name in TOKEN_COORDINATES}
    coords |= {name: ("prompt", _stack([row[name] for row in rows])) for name in FACT_COORDINATES}
    coords |= {name: ("model", _stack([value])) for name, value in model.items()}
    dataset = xr.Dataset(variables, {"prompt": _stack(list(records)), **coords}, attrs)
    labels = {dim: np.arange(size) for dim, size in dataset.sizes.items() if dim not in dataset.coords}
    return dataset.assign_coords(labels | {dim: _stack(list(given)) for dim, given in named.items() if dim in labels})


def _stack(values: Sequence[Any]) -> np.ndarray:
    """One array, padded with NaN or, for text, with the empty string."""
    arrays = [np.asarray(value, dtype=object if isinstance(value, str) else None) for value in values]
    arrays = [array.astype(object) if array.dtype.kind == "U" else array for array in arrays]
    if all(array.shape == arrays[0].shape for array in arrays):
        return np.stack(arrays)
    shape = np.max([array.shape for array in arrays], axis=0)
    dtype = np.result_type(*{array.dtype for array in arrays}, np.float32)  # whole numbers have no NaN
    stacked = np.full((len(arrays), *shape), "" if dtype.kind == "O" else np.nan, dtype=dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(slice(size) for size in array.shape)] = array
    return stacked


def join_facts(parts: Sequence[xr.Dataset]) -> xr.Dataset:
    """One model's parts as one dataset, in the order of the facts' ids. The first part wins where they overlap."""
    for dim, labels in parts[0].indexes.items():
        is_named = dim not in ("model", "prompt") and labels.dtype.kind == "O"
        if is_named and any(set(part.indexes.get(dim, ())) != set(labels) for part in parts):
            raise TraceError(
                f"Results of {parts[0].model.values[0]} with the same settings have different labels for {dim!r}: "
                "add what changed to the experiment's settings(), and remove the old run's folder."
            )
    joined = _concat(parts, "prompt", "override").drop_duplicates("prompt")
    return joined if joined.indexes["prompt"].is_monotonic_increasing else joined.sortby("prompt")


def join_models(datasets: Sequence[xr.Dataset]) -> xr.Dataset:
    """Join the results of one experiment on several models into one dataset.

    Args:
        datasets: Results of the same experiment. Those of one model are joined by their facts, and must have the same
            settings.

    Returns:
        One dataset with every model along `model`. Where a model lacks a fact or a layer, its values are NaN. The
        attributes are those that all models share; the coordinate `metadata` has each model's own.

    Examples:
        >>> tr.join_models([tr.lens(model, facts[:1]), tr.lens(model, facts[1:3])]).sizes["prompt"]
        3
    """
    labels = [label for dataset in datasets for label in dataset.model.values]
    if len(set(labels)) < len(labels):
        datasets = [_one_model(label, datasets) for label in dict.fromkeys(labels)]
    if len(datasets) == 1:
        return datasets[0]
    facts = pd.concat(
        [pd.DataFrame({name: ds[name].values for name in FACT_COORDINATES}, ds.prompt.values) for ds in datasets]
    )
    joined = _concat([dataset.drop_vars(FACT_COORDINATES) for dataset in datasets], "model", "drop_conflicts")
    facts = facts[~facts.index.duplicated()].loc[joined.prompt.values]
    return joined.assign_coords({name: ("prompt", facts[name].to_numpy(dtype=object)) for name in FACT_COORDINATES})


def relabelled(dataset: xr.Dataset, label: str) -> xr.Dataset:
    """One model's dataset under this label."""
    return dataset.assign_coords(model=_stack([label]))


def _one_model(label: str, datasets: Sequence[xr.Dataset]) -> xr.Dataset:
    parts = [dataset.sel(model=[label]) for dataset in datasets if label in dataset.model.values]
    parts = [part.isel(prompt=part.n_tokens.notnull().values[0]) for part in parts]
    settings = [json.loads(part.metadata.item()) | dict.fromkeys(PROVENANCE) for part in parts]
    if any(other != settings[0] for other in settings):
        raise TraceError(f"Two results of {label} differ in weights or settings: load each with a name= of its own.")
    return join_facts(parts)


def _concat(datasets: Sequence[xr.Dataset], dim: str, attrs: Any) -> xr.Dataset:
    if len(datasets) == 1:
        return datasets[0]
    # Text is padded with "". Single values keep NaN, or a fact that a model never saw would read as "not skipped".
    text = {name: "" for name, values in datasets[0].variables.items() if values.dtype == object and values.ndim > 2}
    if dim == "model":
        labels = [xr.Dataset(coords=dataset.indexes).drop_vars("model") for dataset in datasets]
        indexes = {name: index for each in xr.align(*labels, join="outer") for name, index in each.indexes.items()}
        datasets = [padded(dataset, indexes, text) for dataset in datasets]
    return xr.concat(
        datasets,
        dim,
        data_vars="minimal",
        coords="minimal",
        compat="override",
        join="outer",
        fill_value=text,
        combine_attrs=attrs,
    )
