"""One dataset, one netCDF4 file: written whole or not at all, and named by its checksum."""

from __future__ import annotations

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.errors import TraceError, first_line

FORMAT_VERSION = 1
CHUNK_VALUES = 2**20
_CODED = ("top_tokens", "top_tokens_clean")
"""Text compresses badly, so these are stored as indices into a `vocabulary` variable."""


class DamagedFileError(TraceError):
    pass


def require_known_format(version: Any, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise TraceError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: upgrade trace-remote."
        )


@contextmanager
def scratch_file(folder: Path) -> Iterator[Path]:
    """A name to write under, which no reader looks at; `publish` gives the file its real one."""
    scratch = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield scratch
    except (OSError, RuntimeError) as error:  # netCDF reports a full disk as a RuntimeError
        raise TraceError(
            f"Can't write in {folder} ({first_line(error)}). Check its free space and permissions, then run the "
            "same command again: finished facts are kept."
        ) from error
    finally:
        if scratch.exists():
            scratch.unlink()


def publish(scratch: Path, path: Path) -> None:
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    scratch.replace(path)


def write(dataset: xr.Dataset, folder: Path, prefix: str) -> Path:
    with scratch_file(folder) as scratch:
        write_group(dataset, scratch, None)
        path = folder / f"{prefix}-{_checksum(scratch)}.nc"
        publish(scratch, path)
    return path


def write_group(dataset: xr.Dataset, path: Path, group: str | None) -> None:
    """Add a group to a file; or with None, write the file."""
    encoded = _encode(dataset)
    encoding = {name: _storage(variable) for name, variable in encoded.variables.items()}
    encoded.to_netcdf(path, "a" if group else "w", group=group, engine="netcdf4", encoding=encoding)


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
    named = None if group else re.fullmatch(r"\w+-([0-9a-f]{16})", path.stem)
    intact = named is None or named[1] == _checksum(path)
    damaged = DamagedFileError(f"{path} is damaged: run the command that made it again, to recompute its facts.")
    try:
        stored = xr.open_dataset(path, group=group, engine="netcdf4", chunks={})
        version = stored.attrs["format_version"]
    except FileNotFoundError:
        raise
    except (OSError, KeyError, ValueError, RuntimeError, AttributeError) as error:
        raise damaged from error
    require_known_format(version, path)
    if not intact:
        stored.close()
        raise damaged
    return _decode(stored)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _encode(dataset: xr.Dataset) -> xr.Dataset:
    dataset = dataset.compute().drop_encoding().assign_attrs(format_version=FORMAT_VERSION)
    if coded := [name for name in _CODED if name in dataset]:
        codes, vocabulary = pd.factorize(np.concatenate([dataset[name].values.ravel() for name in coded]))
        for name in coded:
            own, codes = np.split(codes, [dataset[name].size])
            note = {"comment": "indices into the variable 'vocabulary'"}
            dataset[name] = (dataset[name].dims, own.astype(np.int32).reshape(dataset[name].shape), note)
        dataset["vocabulary"] = ("token", vocabulary)
    return dataset


def _decode(stored: xr.Dataset) -> xr.Dataset:
    dataset = stored.drop_encoding()
    for name, variable in dataset.variables.items():
        if variable.chunks and (name in dataset.coords or variable.ndim <= 2):
            variable.load(scheduler="synchronous")
    if "vocabulary" in dataset:
        vocabulary = dataset["vocabulary"].values
        for name in _CODED:
            dataset[name] = (dataset[name].dims, dataset[name].data.map_blocks(vocabulary.take, dtype=object))
        dataset = dataset.drop_vars("vocabulary")
    dataset.set_close(stored.close)
    return dataset
