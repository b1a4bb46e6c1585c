"""Pad a lazy array to the facts, tokens and layers of several models, in few tasks.

xarray's own outer join makes a task for nearly every fact, which takes longer than reading them all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import dask.array
import numpy as np
import pandas as pd
import xarray as xr

BLOCK_VALUES = 2**23


def padded(dataset: xr.Dataset, indexes: Mapping[Any, pd.Index], fills: Mapping[Any, Any]) -> xr.Dataset:
    """The dataset on these indexes, which hold its own. What it lacks is NaN, or the variable's fill."""
    present = dataset.indexes
    rows = indexes["prompt"].get_indexer(present["prompt"])
    extends = all(
        present[dim].equals(indexes[dim][: len(present[dim])]) for dim in present if dim not in ("model", "prompt")
    )
    if not extends or (np.diff(rows) < 0).any():
        return dataset
    lazy = [
        name for name, values in dataset.data_vars.items() if values.chunks and values.dims[:2] == ("model", "prompt")
    ]
    result = dataset.drop_vars(lazy).reindex({dim: indexes[dim] for dim in present if dim != "model"}, fill_value=fills)
    for name in lazy:
        values = dataset[name]
        shape = [result.sizes[dim] for dim in values.dims]
        step = max(1, BLOCK_VALUES // math.prod(shape[2:]))
        blocks = []
        for start in range(0, shape[1], step):
            first, stop = np.searchsorted(rows, [start, start + step])
            size = (shape[0], min(step, shape[1] - start), *shape[2:])
            part, fill = values.data[:, first:stop].rechunk(-1), fills.get(name, np.nan)
            meta = np.empty((0,) * part.ndim, part.dtype)
            blocks.append(part.map_blocks(_placed, tuple(rows[first:stop] - start), size, fill, chunks=size, meta=meta))
        result[name] = (values.dims, dask.array.concatenate(blocks, axis=1))
    return result[list(dataset.data_vars)]


def _placed(part: np.ndarray, rows: tuple[int, ...], size: tuple[int, ...], fill: Any) -> np.ndarray:
    block = np.full(size, fill, part.dtype)
    places: Any = (slice(None), list(rows), *map(slice, part.shape[2:]))
    block[places] = part
    return block
