"""A run: one experiment on one set of weights with one set of settings, in a folder of its own.

Any number of processes may add to a run. Each part is a new file; merging writes the merged file before it removes
the parts, and readers drop duplicates, so no moment exists at which a kill loses a stored fact.

What needs xarray is imported late, here and in `catalog.py`, so that listing a store does not wait for it.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from filelock import FileLock

from trace_remote.store import files
from trace_remote.writing import SCRATCH, replacing

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)
Content = TypeVar("Content")

FACTS_PER_FILE = 500
"""Merging stops at about this size, so that it needs no more memory as a run grows."""
MOST_PARTS = 32
STALE_SECONDS = 3600


@dataclass(frozen=True)
class Run:
    folder: Path
    experiment: str
    model: str
    settings: dict[str, Any] = field(compare=False)
    """All that its numbers depend on, the weights' identity included."""

    @classmethod
    def of(cls, store: Path, experiment: str, model: str, settings: dict[str, Any]) -> Run:
        """The run with these settings, whether it has begun or not."""
        key = hashlib.sha256(json.dumps([experiment, model, settings], sort_keys=True).encode()).hexdigest()[:12]
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", model).strip("-.")[-80:] or "model"
        return cls(store.expanduser() / experiment / f"{name}-{key}", experiment, model, settings)

    @classmethod
    def at(cls, folder: Path) -> Run:
        path = folder / "run.json"
        try:
            description = json.loads(path.read_text(encoding="utf-8"))
            files.require_known_format(description["format_version"], path)
            return cls(folder, description["experiment"], description["model"], description["settings"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
            raise files.DamagedFileError(f"{path} is damaged: run the command that made it again.") from error

    @property
    def id(self) -> str:
        return self.folder.name.rpartition("-")[2]

    def fact_ids(self, repair: bool = False) -> set[str]:
        """Those that are stored. With `repair`, a damaged file is set aside and is no error."""
        return {label for ids in self._read(files.fact_ids, repair).values() for label in ids}

    def begin(self) -> set[str]:
        """Get ready to add facts, and return the ids of those that are already stored."""
        done = self.fact_ids(repair=True)
        description = {"experiment": self.experiment, "model": self.model, "settings": self.settings}
        with replacing(self.folder / "run.json") as scratch:
            scratch.write_text(json.dumps({"format_version": files.FORMAT_VERSION, **description}, indent=1))
        return done

    def add(self, part: xr.Dataset) -> None:
        from trace_remote.store.encoding import write

        write(part, self.folder, "part")
        if len(list(self.folder.glob("part-*.nc"))) >= MOST_PARTS:
            self.compact()

    def compact(self) -> None:
        with FileLock(self.folder / "merge.lock"):
            sizes = {path: len(ids) for path, ids in self._read(files.fact_ids, repair=True).items()}
            groups: list[list[Path]] = [[]]
            for path, size in sizes.items():
                if path.name.startswith("part-") or size < FACTS_PER_FILE:
                    if sum(sizes[other] for other in groups[-1]) >= FACTS_PER_FILE:
                        groups.append([])
                    groups[-1].append(path)
            for group in groups:
                if len(group) > 1 or any(path.name.startswith("part-") for path in group):
                    self._merge(group)
            for scratch in self.folder.glob(f"{SCRATCH}*"):
                if _age(scratch) > STALE_SECONDS:  # left by a killed process
                    shutil.rmtree(scratch, ignore_errors=True)

    def _merge(self, paths: list[Path]) -> None:
        from trace_remote.store.encoding import read, write
        from trace_remote.store.schema import join_facts

        parts = []
        for path in paths:
            with read(path) as part:
                parts.append(part.compute())
        merged = write(join_facts(parts), self.folder, "results")
        for path in set(paths) - {merged}:
            path.unlink()

    def dataset(self) -> xr.Dataset | None:
        """Everything stored so far, read lazily; None if that is nothing."""
        from trace_remote.store.encoding import read
        from trace_remote.store.schema import join_facts

        parts = list(self._read(read, repair=False).values())
        return join_facts(parts) if parts else None

    def _read(self, read: Callable[[Path], Content], repair: bool) -> dict[Path, Content]:
        while True:
            paths = sorted(self.folder.glob("*.nc"), reverse=True)
            try:
                return {path: part for path in paths if (part := _read_part(read, path, repair)) is not None}
            except FileNotFoundError:
                if paths == sorted(self.folder.glob("*.nc"), reverse=True):
                    raise  # otherwise another process has just merged them


def _read_part(read: Callable[[Path], Content], path: Path, repair: bool) -> Content | None:
    try:
        return read(path)
    except files.DamagedFileError:
        if not repair:
            raise
        log.warning("%s is damaged. It is set aside, and its facts will be computed again.", path)
        path.replace(path.with_suffix(".damaged"))
        return None


def _age(path: Path) -> float:
    try:
        return time.time() - path.stat().st_mtime
    except FileNotFoundError:
        return 0
