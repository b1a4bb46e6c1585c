"""The runs inside a netCDF file that `export` wrote."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import netCDF4

from trace_remote.errors import TraceError, require_known_format
from trace_remote.store import files
from trace_remote.store.run import Run
from trace_remote.store.sharing import blame_missing_locks

if TYPE_CHECKING:
    import xarray as xr


@dataclass(frozen=True)
class ExportedRun(Run):
    """Its `folder` is the file's path."""

    group: str = field(kw_only=True)

    @property
    def id(self) -> str:
        return self.group.rpartition("/")[2]

    def fact_ids(self) -> set[str]:
        return set(files.fact_ids(self.folder, self.group))

    def dataset(self) -> xr.Dataset:
        from trace_remote.store.encoding import read

        return read(self.folder, self.group)


def exported_runs(path: Path) -> list[Run]:
    try:
        with netCDF4.Dataset(path) as root:
            require_known_format(root.format_version, files.FORMAT_VERSION, path)
            described = json.loads(root.runs)
    except (OSError, AttributeError) as error:
        blame_missing_locks(path)
        if isinstance(error, PermissionError):
            raise files.unreadable(path, error) from error
        raise TraceError(f"{path} is not a whole export: name a store's folder, or what `export` wrote.") from error
    return [ExportedRun(path, **run) for run in described]
