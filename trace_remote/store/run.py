"""A run: one experiment on one set of weights with one set of settings, in a folder of its own.

Any number of processes may add to a run. Each part is a new file; merging writes the merged file before it removes
the parts, and readers drop duplicates, so no moment exists at which a kill loses a stored fact.

What needs xarray is imported late, here and in `catalog.py`, so that listing a store does not wait for it.
"""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.errors import TraceError, require_known_format
from trace_remote.ids import content_id
from trace_remote.store import files
from trace_remote.store.sharing import make_folder, may_remove, taking_turns
from trace_remote.writing import replacing

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)

FACTS_PER_FILE = 500
"""Merging stops at about this size, so that it needs no more memory as a run grows."""
MOST_PARTS = 32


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
        key = content_id([experiment, model, settings], 12, sort_keys=True)
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", model).strip("-.")[-80:] or "model"
        return cls(store.expanduser() / experiment / f"{name}-{key}", experiment, model, settings)

    @classmethod
    def at(cls, folder: Path) -> Run:
        description = _description(folder)
        return cls(folder, description["experiment"], description["model"], description["settings"])

    @property
    def id(self) -> str:
        return self.folder.name.rpartition("-")[2]

    def fact_ids(self) -> set[str]:
        return set().union(*self._read(files.fact_ids, repair=False).values())

    def begin(self, splitting: list[int]) -> set[str]:
        """Get ready to add facts whose tokenizer splits a fixed text so, and return the ids of the stored ones."""
        done: set[str] = set().union(*self._read(files.fact_ids, repair=True).values())
        stored = self.require_splitting(splitting) if done else None
        # Stored facts can be used from a folder that only its owner may write to.
        if stored is None:
            description = {"experiment": self.experiment, "model": self.model, "settings": self.settings}
            make_folder(self.folder, self.folder.parents[1])
            with replacing(self.folder / "run.json") as scratch:
                content = {"format_version": files.FORMAT_VERSION, **description, "splitting": splitting}
                scratch.write_text(json.dumps(content, indent=1))
        return done

    def require_splitting(self, splitting: list[int]) -> list[int] | None:
        """Refuse a tokenizer that splits a fixed text otherwise than the run's did. Gives the run's splitting."""
        stored = None
        with suppress(FileNotFoundError, NotADirectoryError, files.DamagedFileError):
            stored = _description(self.folder).get("splitting")
        if stored not in (None, splitting) and files.stored_in(self.folder):
            raise TraceError(
                f"{self.model} has results in {self.folder} from a tokenizer that splits text differently: use "
                "another store, or load this one with a name= of its own."
            )
        return stored

    def add(self, part: xr.Dataset) -> None:
        from trace_remote.store.encoding import write

        write(part, self.folder, "part")
        if len(list(self.folder.glob("part-*.nc"))) >= MOST_PARTS:
            self.compact()

    def compact(self) -> None:
        if not os.access(self.folder, os.W_OK):
            return
        # Where there are no locks, another process may merge the same files first.
        with taking_turns(self.folder / "merge.lock"), suppress(FileNotFoundError):
            sizes = {path: len(ids) for path, ids in self._read(files.fact_ids, repair=True).items()}
            groups: list[list[Path]] = [[]]
            for path, size in sizes.items():
                if (path.name.startswith("part-") or size < FACTS_PER_FILE) and may_remove(path):
                    if sum(sizes[other] for other in groups[-1]) >= FACTS_PER_FILE:
                        groups.append([])
                    groups[-1].append(path)
            for group in groups:
                if len(group) > 1 or any(path.name.startswith("part-") for path in group):
                    self._merge(group)

    def _merge(self, paths: list[Path]) -> None:
        from trace_remote.store.encoding import read, write
        from trace_remote.store.schema import join_facts

        parts = []
        for path in paths:
            with read(path) as part:
                parts.append(part.compute())
        merged = write(join_facts(parts), self.folder, "results")
        for path in set(paths) - {merged}:
            # Windows keeps a file that a dataset still reads. A later merge removes it.
            with suppress(PermissionError):
                path.unlink(missing_ok=True)

    def dataset(self) -> xr.Dataset | None:
        """Everything stored so far, read lazily; None if that is nothing."""
        from trace_remote.store.encoding import read
        from trace_remote.store.schema import join_facts

        parts = list(self._read(read, repair=False).values())
        for part in parts:
            part.set_close(None)  # or even a computed copy would keep the file open
        return join_facts(parts) if parts else None

    def _read[Content](self, read: Callable[[Path], Content], repair: bool) -> dict[Path, Content]:
        while True:
            paths = files.stored_in(self.folder)
            try:
                return {path: part for path in paths if (part := _read_part(read, path, repair)) is not None}
            except FileNotFoundError:
                if paths == files.stored_in(self.folder):
                    raise  # otherwise another process has just merged them


def _description(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        require_known_format(stored["format_version"], files.FORMAT_VERSION, path)
        return stored | {name: stored[name] for name in ("experiment", "model", "settings")}
    except PermissionError as error:
        raise files.unreadable(path, error) from error
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise files.DamagedFileError(f"{path} is damaged: run the command that made it again.") from error


def _read_part[Content](read: Callable[[Path], Content], path: Path, repair: bool) -> Content | None:
    try:
        return read(path)
    except files.DamagedFileError:
        if not repair:
            raise
        try:
            path.replace(path.with_suffix(".damaged"))
        except PermissionError as error:
            raise TraceError(f"{path} is damaged, and you may not move it: ask its owner to remove it.") from error
        log.warning("%s is damaged. It is set aside, and its facts will be computed again.", path)
        return None
