"""One dataset, one netCDF4 file or group."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.errors import first_line
from trace_remote.store.files import FORMAT_VERSION, checksum, fact_ids, reading
from trace_remote.store.sharing import blame_missing_locks
from trace_remote.writing import publish, scratch_for

CHUNK_VALUES = 2**20
_CODED = ("top_tokens", "top_tokens_clean")
"""Text compresses badly, so these are stored as indices into a `vocabulary` variable."""


def write(dataset: xr.Dataset, folder: Path, prefix: str) -> Path:
    """A new file, named by its checksum."""
    with scratch_for(folder / prefix) as scratch:
        write_group(dataset, scratch, None)
        path = folder / f"{prefix}-{checksum(scratch)}.nc"
        publish(scratch, path)
    return path


def write_group(dataset: xr.Dataset, path: Path, group: str | None) -> None:
    """Add a group to a file; or with None, write the file."""
    encoded = _encode(dataset)
    encoding = {name: _storage(variable) for name, variable in encoded.variables.items()}
    try:
        encoded.to_netcdf(path, "a" if group else "w", group=group, engine="netcdf4", encoding=encoding)
    except OSError:
        blame_missing_locks(path)
        raise
    except RuntimeError as error:  # netCDF's word for a full disk
        raise OSError(first_line(error)) from error


def _storage(variable: xr.Variable) -> dict[str, Any]:
    if variable.dtype.kind in "OUT":
        # As characters: HDF5 can crash on a file with variable-length strings that is open twice.
        width = max(1, *(len(text.encode()) for text in variable.values.ravel()))
        return {"dtype": "S1", "zlib": True, "complevel": 1, "chunksizes": (*variable.shape, width)}
    if variable.ndim <= 2:
        return {}
    facts = min(variable.shape[1], max(1, CHUNK_VALUES // variable[0, 0].size))
    return {"zlib": True, "complevel": 1, "chunksizes": (1, facts, *variable.shape[2:])}


def read(path: Path, group: str | None = None) -> xr.Dataset:
    """The file's dataset: labels and single numbers in memory, the rest read lazily."""
    fact_ids(path, group)  # for its checks
    with reading(path):
        return _decode(xr.open_dataset(path, group=group, engine="netcdf4", chunks={}))


def _encode(dataset: xr.Dataset) -> xr.Dataset:
    dataset = dataset.compute().drop_encoding().assign_attrs(format_version=FORMAT_VERSION)
    if coded := [name for name in _CODED if name in dataset]:
        codes, vocabulary = pd.factorize(np.concatenate([dataset[name].values.ravel() for name in coded]))
        for name in coded:
            part, codes = np.split(codes, [dataset[name].size])
            note = {"comment": "indices into the variable 'vocabulary'"}
            dataset[name] = (dataset[name].dims, part.astype(np.int32).reshape(dataset[name].shape), note)
        dataset["vocabulary"] = ("token", vocabulary)
    return dataset


def _decode(stored: xr.Dataset) -> xr.Dataset:
    dataset = stored.drop_encoding()
    for name, variable in dataset.variables.items():
        if variable.chunks and (name in dataset.coords or variable.ndim <= 2):
            variable.load(scheduler="synchronous")
    if "vocabulary" in dataset:
        vocabulary = dataset["vocabulary"].values
        for name in dataset.keys() & set(_CODED):
            dataset[name] = (dataset[name].dims, dataset[name].data.map_blocks(vocabulary.take, dtype=object))
        dataset = dataset.drop_vars("vocabulary")
    dataset.set_close(stored.close)
    return dataset
