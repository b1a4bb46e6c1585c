"""A run: one experiment on one set of weights with one set of settings, in a folder of its own.

Any number of processes may add to a run. Each part is a new file; merging writes the merged file before it removes
the parts, and readers drop duplicates, so no moment exists at which a kill loses a stored fact.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xarray as xr
from filelock import FileLock

from trace_remote.store import files
from trace_remote.store.schema import join_facts

log = logging.getLogger(__name__)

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

    def begin(self) -> set[str]:
        """Get ready to add facts, and return the ids of those that are already stored."""
        done: set[str] = set()
        for part in self._read(repair=True).values():
            done.update(part.prompt.values)
            part.close()
        description = {"experiment": self.experiment, "model": self.model, "settings": self.settings}
        with files.scratch_file(self.folder) as scratch:
            scratch.write_text(json.dumps({"format_version": files.FORMAT_VERSION, **description}, indent=1))
            files.publish(scratch, self.folder / "run.json")
        return done

    def add(self, part: xr.Dataset) -> None:
        files.write(part, self.folder, "part")
        if len(list(self.folder.glob("part-*.nc"))) >= MOST_PARTS:
            self.compact()

    def compact(self) -> None:
        with FileLock(self.folder / "merge.lock"):
            parts = self._read(repair=True)
            groups: list[list[Path]] = [[]]
            for path in parts:
                if path.name.startswith("part-") or parts[path].sizes["prompt"] < FACTS_PER_FILE:
                    if sum(parts[other].sizes["prompt"] for other in groups[-1]) >= FACTS_PER_FILE:
                        groups.append([])
                    groups[-1].append(path)
            for group in groups:
                if len(group) > 1 or any(path.name.startswith("part-") for path in group):
                    merged = files.write(join_facts([parts[path].compute() for path in group]), self.folder, "results")
                    for path in set(group) - {merged}:
                        parts[path].close()
                        path.unlink()
            for part in parts.values():
                part.close()
            for scratch in self.folder.glob("*.tmp"):
                if _age(scratch) > STALE_SECONDS:  # left by a killed process
                    scratch.unlink(missing_ok=True)

    def dataset(self) -> xr.Dataset | None:
        """Everything stored so far, read lazily; None if that is nothing."""
        parts = list(self._read(repair=False).values())
        return join_facts(parts) if parts else None

    def _read(self, repair: bool) -> dict[Path, xr.Dataset]:
        while True:
            paths = sorted(self.folder.glob("*.nc"), reverse=True)
            try:
                return {path: part for path in paths if (part := _read_part(path, repair)) is not None}
            except FileNotFoundError:
                if paths == sorted(self.folder.glob("*.nc"), reverse=True):
                    raise  # otherwise another process has just merged them


def _read_part(path: Path, repair: bool) -> xr.Dataset | None:
    try:
        return files.read(path)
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
