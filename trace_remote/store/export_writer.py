"""A store's results as one tidy CSV file, or as one netCDF file that opens like a store."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.errors import TraceError
from trace_remote.store import files
from trace_remote.store.encoding import write_group
from trace_remote.store.run import Run
from trace_remote.store.schema import FACT_COORDINATES
from trace_remote.writing import replacing

FORMAT = "trace-remote export"
ROWS_AT_ONCE = 200_000
_COLUMNS = ("experiment", "model", "run", "prompt", *FACT_COORDINATES, "variable")
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NOT_READ_AS_TEXT = re.compile(
    rf"""[\t\r\n']|\s*(?:[=+\-@＝＋－＠#]|(?:true|false)\s*$|(?=.*\d)(?:[\d\s.,:/%$€£()e-]|{_MONTH}|[ap]m)+$)""", re.I
)


def export(runs: Iterable[tuple[Run, xr.Dataset]], path: Path, overwrite: bool) -> Path:
    writers = {".csv": _write_csv, ".nc": _write_netcdf}
    if path.suffix.lower() not in writers:
        raise TraceError(f"Can't tell the format of {path}: end its name in .csv or .nc.")
    if path.exists() and not overwrite:
        raise TraceError(f"{path} exists: name another file, or replace it with --overwrite (overwrite=True).")
    with replacing(path) as scratch:
        writers[path.suffix.lower()](list(runs), scratch)
    return path


def _write_netcdf(runs: list[tuple[Run, xr.Dataset]], path: Path) -> None:
    described = [
        {
            "experiment": run.experiment,
            "model": run.model,
            "settings": run.settings,
            "group": f"{run.experiment}/{run.id}",
        }
        for run, _ in runs
    ]
    attrs = {"format": FORMAT, "format_version": files.FORMAT_VERSION, "runs": json.dumps(described)}
    write_group(xr.Dataset(attrs=attrs), path, None)
    for description, (_, dataset) in zip(described, runs, strict=True):
        write_group(dataset, path, str(description["group"]))


def _write_csv(runs: list[tuple[Run, xr.Dataset]], path: Path) -> None:
    dims = dict.fromkeys(dim for _, dataset in runs for name in dataset for dim in dataset[name].dims[2:])
    columns = [*_COLUMNS, *dims, *["token"] * ("position" in dims), "value", "text_value"]
    # Without the byte-order mark, Excel takes the file for a legacy encoding.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        pd.DataFrame(columns=columns).to_csv(file, index=False, lineterminator="\r\n")
        for run, dataset in runs:
            for table in _tables(dataset.isel(model=0)):
                table = table.assign(experiment=run.experiment, model=run.model, run=run.id)
                for name in table.columns[[not pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]]:
                    codes, texts = pd.factorize(table[name])
                    table[name] = np.array([as_text(text) for text in texts], dtype=object)[codes]
                table.reindex(columns=columns).to_csv(file, index=False, header=False, lineterminator="\r\n")


def _tables(dataset: xr.Dataset) -> Iterator[pd.DataFrame]:
    """A row for each measured value, a block of facts at a time."""
    for name, variable in dataset.data_vars.items():
        step = max(1, ROWS_AT_ONCE * dataset.sizes["prompt"] // variable.size)
        column = "text_value" if variable.dtype == object else "value"
        for start in range(0, dataset.sizes["prompt"], step):
            table = variable.isel(prompt=slice(start, start + step)).to_dataframe(column).reset_index()
            table = table[table[column].notna() & (table[column] != "")]
            yield table.drop(columns="metadata").rename(columns={"tokens": "token"}).assign(variable=name)


def as_text(text: str) -> str:
    """With an apostrophe first, if a spreadsheet would make a formula, a number or a date of it, or it has one."""
    return f"'{text}" if _NOT_READ_AS_TEXT.match(text) else text
