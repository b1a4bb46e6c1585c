"""An edit as a thing: to apply, undo, stack, save and export."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.editing import files
from trace_remote.editing.export import export, require_exportable
from trace_remote.editing.origin import Origin
from trace_remote.engine.editing.changes import Changes, combine
from trace_remote.engine.matrices import matrix_shape
from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import loaded
from trace_remote.models.adapters import plain_name
from trace_remote.writing import require_writable

if TYPE_CHECKING:
    from trace_remote.models.model import Model


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to some of a model's matrices. Get one from `trace_remote.edit` or `trace_remote.load_edit`."""

    changes: Changes = field(repr=False)
    """By module: the factors whose product, (out, in), is added to its matrix."""
    base: Origin
    history: list[dict[str, Any]] = field(repr=False)
    """For each edit that went into it: its settings, `requests` and `damage`, the ratio of perplexities."""

    @cached_property
    def label(self) -> str:
        """Its method and a checksum, as in "rome-3fa9c1d2"."""
        digest = hashlib.sha256()
        for path, change in sorted(self.changes.items()):
            digest.update(path.encode())
            for factor in change:
                digest.update(factor.contiguous().numpy().tobytes())
        return "-".join([*dict.fromkeys(step["method"] for step in self.history), digest.hexdigest()[:8]])

    @property
    def requests(self) -> list[dict[str, Any]]:
        """Each one's `prompt`, `subject`, `new` and `old`, and `failed`, which is empty or says why.

        `strength`, `guarded` and `repairs` say how it was made in the end, and `probes` what it did to other subjects.
        """
        return [request for step in self.history for request in step["requests"]]

    @property
    def failed(self) -> list[dict[str, Any]]:
        return [request for request in self.requests if request["failed"]]

    def __repr__(self) -> str:
        made = len(self.requests) - len(self.failed)
        return f"<Edit {self.label} of {self.base.name}: {made} of {len(self.requests)} requests>"

    def __add__(self, other: Edit) -> Edit:
        """Both as one. The sum is not checked: to have that, make the second while the first is applied."""
        if difference := self.base.difference(other.base):
            raise TraceError(f"{other.label} is for another model than {self.label}: {difference}. Keep them apart.")
        return Edit(combine(self.changes, other.changes), self.base, self.history + other.history)

    def apply(self, model: Model) -> None:
        """Put it in force, on top of any others, until `undo`."""
        model = loaded(model)
        with model.steady():
            if self.label in model.edits:
                raise TraceError(f"{self.label} is already applied to {model.base_name}: undo it first.")
            if difference := self.base.difference(Origin.of(model)) or self._misfit(model):
                revision = f" at revision {self.base.revision}" if self.base.revision else ""
                raise TraceError(
                    f"{self.label} was made for {self.base.name}{revision}, and {model.name} is another model: "
                    f"{difference}. Load that model, or make the edit again for this one."
                )
            model.add_edit(self.label, self._by_module)

    @property
    def _by_module(self) -> Changes:
        """A file can name the modules as PEFT's wrapper does."""
        return {plain_name(path): change for path, change in self.changes.items()}

    def _misfit(self, model: Model) -> str:
        projections = model.projections()
        for path, change in self._by_module.items():
            shape = (change[0].shape[0], change[-1].shape[1])
            if path not in projections or matrix_shape(projections[path]) != shape:
                return f"it has no such matrix as {path}"
        return ""

    def undo(self, model: Model) -> None:
        """Take it off. The model's own weights were never written to, so they are bit for bit as before."""
        if self.label not in loaded(model).edits:
            raise TraceError(f"{self.label} is not applied to {model.name}: there is nothing to undo.")
        model.remove_edit(self.label)

    @contextmanager
    def applied(self, model: Model) -> Iterator[Model]:
        self.apply(model)
        try:
            yield model
        finally:
            model.remove_edit(self.label)

    def save(self, path: str | os.PathLike) -> Path:
        """Write a safetensors file. It replaces an earlier edit of that name, and no other kind of file."""
        return files.write(Path(path).expanduser(), self.changes, self.base, self.history)

    def export(self, model: Model, folder: str | os.PathLike) -> Path:
        """Save the model with this edit, and any other edits and adapters in force, as an ordinary checkpoint."""
        folder = Path(folder).expanduser()
        self.check_destinations(None, folder)
        with loaded(model).steady(), nullcontext() if self.label in model.edits else self.applied(model):
            export(model, folder)
        return folder

    @staticmethod
    def check_exportable(model: Model) -> None:
        """Raise now what `export` would raise about this model, after the work."""
        require_exportable(model)

    @staticmethod
    def check_destinations(file: str | os.PathLike | None, folder: str | os.PathLike | None) -> None:
        """Raise now what `save` and `export` would raise about these, after the work."""
        for destination in (file, folder):
            if destination is not None:
                require_writable(Path(destination).expanduser())
        if file is not None:
            files.require_replaceable(Path(file).expanduser())
        path = Path(folder or "").expanduser()
        if file and folder and Path(file).expanduser().resolve().is_relative_to(path.resolve()):
            raise TraceError(f"{file} would lie inside the checkpoint {folder}: put it beside that folder.")
        if folder is not None and path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise TraceError(f"{folder} is not an empty folder: name a new one, so that nothing is overwritten.")


def load_edit(path: str | os.PathLike) -> Edit:
    """An edit from its file."""
    return Edit(*files.read(Path(path).expanduser()))
