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
from weakref import WeakKeyDictionary

from trace_remote.editing import files
from trace_remote.editing.export import export, require_exportable
from trace_remote.editing.origin import Origin
from trace_remote.engine.changes import Changes, combine
from trace_remote.engine.matrices import matrix_shape
from trace_remote.errors import TraceError
from trace_remote.experiments.measurement import loaded
from trace_remote.ids import content_id
from trace_remote.models.adapters import plain_name
from trace_remote.writing import require_writable

if TYPE_CHECKING:
    from trace_remote.models.model import Model

_HISTORIES: WeakKeyDictionary[Model, dict[str, list[dict[str, Any]]]] = WeakKeyDictionary()
"""Of the edits that have been applied to each model, by their labels."""


def applied_history(model: Model) -> list[dict[str, Any]]:
    """The history of the edits that are in force, as if they were one."""
    return [step for label in model.edits for step in _HISTORIES.get(model, {}).get(label, [])]


def _parts(history: list[dict[str, Any]]) -> set[str]:
    """An id for each edit that went into it."""
    return {content_id(step) for step in history}


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to some of a model's matrices. Get one from `edit` or `load_edit`.

    `first + second` is both edits as one. That sum is not checked: to have the two checked together, make the second
    while the first is applied.

    Attributes:
        changes: For each changed module, by its name, the factors whose product (out, in) is added to its matrix.
        base: The model that the edit was made for: its `name`, `revision` and `dtype`.
        history: For each call of `edit` that went into it, a dict of the settings, the `requests`, the edits that it
            was made `on_top_of`, and its `damage`: the perplexity on neutral text, over that of the unedited model.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
        >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
        >>> edit.base.name, edit.requests[0]["new"], edit.failed
        ('distilbert/distilgpt2', 'Rome', [])
    """

    changes: Changes = field(repr=False)
    base: Origin
    history: list[dict[str, Any]] = field(repr=False)

    @cached_property
    def label(self) -> str:
        """Its method and a checksum, as in "rome-3fa9c1d2"."""
        digest = hashlib.sha256()
        for matrix, change in sorted(self.changes.items()):
            digest.update(matrix.encode())
            for factor in change:
                digest.update(factor.contiguous().numpy().tobytes())
        return "-".join([*dict.fromkeys(step["method"] for step in self.history), digest.hexdigest()[:8]])

    @property
    def requests(self) -> list[dict[str, Any]]:
        """A dict for each request: its `prompt`, `subject`, `new` and `old`, and `failed`, which is empty or says why.

        `strength`, `guarded` and `repairs` describe its last try, and `probes` what that try did to other subjects.
        """
        return [request for step in self.history for request in step["requests"]]

    @property
    def failed(self) -> list[dict[str, Any]]:
        """Those of the `requests` that failed their checks."""
        return [request for request in self.requests if request["failed"]]

    def __repr__(self) -> str:
        made = len(self.requests) - len(self.failed)
        return f"<Edit {self.label} of {self.base.name}: {made} of {len(self.requests)} requests>"

    def __add__(self, other: Edit) -> Edit:
        if not isinstance(other, Edit):
            raise TraceError(f"Only an edit can be added to an edit, not {other!r:.60}: read a file with tr.load_edit.")
        if _parts(self.history) & _parts(other.history):
            raise TraceError(f"{self.label} and {other.label} hold the same edit, which would count twice: keep one.")
        if difference := self.base.difference(other.base):
            raise TraceError(f"{other.label} is for another model than {self.label}: {difference}. Keep them apart.")
        return Edit(combine(self.changes, other.changes), self.base, self.history + other.history)

    def __radd__(self, other: Any) -> Edit:
        return self if other == 0 else self + other  # `sum` starts from 0

    def apply(self, model: Model) -> None:
        """Put the edit in force, on top of any others, until `undo`.

        Args:
            model: The model that the edit was made for, in any precision.

        Examples:
            >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
            >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
            >>> edit.apply(model)
            >>> model.edits == [edit.label]
            True
            >>> edit.undo(model)
        """
        model = loaded(model)
        with model.steady():
            if self.label in model.edits:
                raise TraceError(f"{self.label} is already applied to {model.base_name}: undo it first.")
            applied, parts = _HISTORIES.setdefault(model, {}), _parts(self.history)
            if overlap := [label for label in model.edits if _parts(applied.get(label, [])) & parts]:
                raise TraceError(
                    f"{self.label} and {overlap[0]}, which is applied, hold the same edit, so it would count twice: "
                    "undo that one first."
                )
            self._require_origin(model)
            model.add_edit(self.label, self._by_module)
            applied[self.label] = self.history

    def _require_origin(self, model: Model) -> None:
        if difference := self.base.difference(Origin.of(model)) or self._misfit(model):
            revision = f" at revision {self.base.revision}" if self.base.revision else ""
            raise TraceError(
                f"{self.label} was made for {self.base.name}{revision}, and {model.name} is another model: "
                f"{difference}. Load that model, or make the edit again for this one."
            )

    @property
    def _by_module(self) -> Changes:
        """A file can name the modules as PEFT's wrapper does."""
        return {plain_name(matrix): change for matrix, change in self.changes.items()}

    def _misfit(self, model: Model) -> str:
        projections = model.projections()
        for matrix, change in self._by_module.items():
            shape = (change[0].shape[0], change[-1].shape[1])
            if matrix not in projections or matrix_shape(projections[matrix]) != shape:
                return f"it has no such matrix as {matrix}"
        return ""

    def undo(self, model: Model) -> None:
        """Take the edit off. The model's own weights were never written to, so they are bit for bit as before.

        Args:
            model: A model to which the edit is applied.

        Examples:
            >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
            >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
            >>> edit.apply(model)
            >>> edit.undo(model)
            >>> model.edits
            []
        """
        if self.label not in loaded(model).edits:
            raise TraceError(f"{self.label} is not applied to {model.name}: there is nothing to undo.")
        model.remove_edit(self.label)

    @contextmanager
    def applied(self, model: Model) -> Iterator[Model]:
        """Have the edit in force for the length of a `with` block.

        Args:
            model: The model that the edit was made for, in any precision.

        Returns:
            A context manager that gives the model.

        Examples:
            >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
            >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
            >>> with edit.applied(model):
            ...     tr.own_answer(model, request.prompt, request.subject).object
            'Rome'
        """
        self.apply(model)
        try:
            yield model
        finally:
            model.remove_edit(self.label)

    def save(self, path: str | os.PathLike) -> Path:
        """Write the edit to a safetensors file, for `load_edit` or `--edit`.

        Args:
            path: The file. An earlier edit of that name is replaced, but no other kind of file is.

        Returns:
            The file's path.

        Examples:
            >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
            >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
            >>> edit.save("rome.safetensors").name
            'rome.safetensors'
        """
        return files.write(Path(path).expanduser(), self.changes, self.base, self.history)

    def export(self, model: Model, folder: str | os.PathLike) -> Path:
        """Save the model as an ordinary checkpoint, with this edit and any other edits and adapters in force.

        The checkpoint is loaded again, and kept only if it answers as the edited model does.

        Args:
            model: The model that the edit was made for. It must not be quantised, offloaded or remote.
            folder: A new or empty folder.

        Returns:
            The folder's path.

        Examples:
            >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
            >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
            >>> (edit.export(model, "edited") / "config.json").exists()
            True
        """
        model, folder = loaded(model), Path(folder).expanduser()
        self.check_destinations(None, folder)
        with model.steady(), nullcontext() if self.label in model.edits else self.applied(model):
            self._require_origin(model)  # an adapter may have been switched since it was applied
            export(model, folder)
        return folder

    @staticmethod
    def check_exportable(model: Model) -> None:
        """Find out before a long edit whether `export` will take the model. If not, raise its `TraceError` now.

        Args:
            model: The model.

        Examples:
            >>> tr.Edit.check_exportable(model)
        """
        require_exportable(model)

    @staticmethod
    def check_destinations(file: str | os.PathLike | None, folder: str | os.PathLike | None) -> None:
        """Find out before a long edit whether `save` and `export` can write. If not, raise their `TraceError` now.

        Args:
            file: The file for `save`, or None.
            folder: The folder for `export`, or None.

        Examples:
            >>> tr.Edit.check_destinations("rome.safetensors", "edited")
        """
        for destination in (file, folder):
            if destination is not None:
                require_writable(Path(destination).expanduser())
        if file is not None:
            files.require_replaceable(Path(file).expanduser())
        checkpoint = Path(folder or "").expanduser()
        if file and folder and Path(file).expanduser().resolve().is_relative_to(checkpoint.resolve()):
            raise TraceError(f"{file} would lie inside the checkpoint {folder}: put it beside that folder.")
        if folder is not None and checkpoint.exists() and (not checkpoint.is_dir() or any(checkpoint.iterdir())):
            raise TraceError(f"{folder} is not an empty folder: name a new one, so that nothing is overwritten.")


def load_edit(path: str | os.PathLike) -> Edit:
    """Read an edit from its file.

    Args:
        path: A file that `Edit.save` or `trace-remote edit` wrote.

    Returns:
        The edit, which is not yet applied.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome")
        >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False)
        >>> tr.load_edit(edit.save("rome.safetensors")).label == edit.label
        True
    """
    return Edit(*files.read(Path(path).expanduser()))
