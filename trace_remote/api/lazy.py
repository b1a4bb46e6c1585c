"""A model that is loaded only if the store lacks something, so that a finished study costs neither time nor memory.

Runs are filed under the weights' checksum. The cache remembers which one a checkpoint gave when it was last loaded.
"""

from __future__ import annotations

import json
import logging
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.cache import cache_folder
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.models.names import read_name
from trace_remote.runs.finder import RunFinder
from trace_remote.runs.runner import versions
from trace_remote.witness import Witness
from trace_remote.writing import replacing

if TYPE_CHECKING:
    from trace_remote.editing.edit import Edit
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)


class LazyModel:
    """A model that `study` and `known_to_all` load only if the store lacks something, and then let go.

    Args:
        model: A name on the Hugging Face Hub, or a folder. It may end in "@REVISION" or "+chat", as for `load`.
        edits: Edits to apply once the model has been loaded.
        **options: Any options of `load`.

    Examples:
        >>> lazy = tr.LazyModel("distilbert/distilgpt2", dtype="float32")
        >>> lazy.name  # nothing has been loaded
        'distilbert/distilgpt2'
    """

    def __init__(self, model: str | os.PathLike, *, edits: Iterable[Edit] = (), **options: Any) -> None:
        self.name = os.fspath(model)
        self._named = read_name(model, **{name: options.get(name) for name in ("revision", "chat", "bos")})
        self._edits, self._options = tuple(edits) if isinstance(edits, Iterable) else (edits,), options
        if not all(hasattr(edit, "applied") for edit in self._edits):
            raise TraceError(f"The edits are {edits!r:.60}: give a list of edits, as in edits=[tr.load_edit(file)].")

    def load(self) -> Model:
        """Load the model now, and apply its edits.

        Returns:
            A new `Model` at each call.

        Examples:
            >>> tr.LazyModel("distilbert/distilgpt2").load().layers
            6
        """
        from trace_remote.api.loading import load

        model = load(self.name, **self._options)
        for edit in self._edits:
            edit.apply(model)
        log.info("%s: %d layers, %s, %s path", model.name, model.layers, model.layout["dtype"], model.path)
        return model

    def _note(self) -> Path | None:
        """Its file in the cache, named after all that decides what `load` gives; None if only loading can tell."""
        if any(self._options.get(option) for option in ("remote", "trust_remote_code", "tokenizer", "adapter")):
            return None
        files = _files(self._named.source, self._named.revision)
        # The default precision depends on whether there is a GPU, which only torch could tell.
        machine = [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), versions()]
        choices = [self.name, repr(sorted(self._options.items())), [edit.label for edit in self._edits]]
        return cache_folder("checkpoints", f"{content_id([files, machine, choices])}.json") if files else None


def remembered(model: Model | LazyModel) -> RunFinder | None:
    """What finds a lazy model's runs, if it has been loaded before and can't have changed since."""
    if isinstance(model, LazyModel) and (note := model._note()):
        with suppress(OSError, ValueError, TypeError):
            name, identity, splitting, witness = json.loads(note.read_bytes())
            return RunFinder(name, identity, splitting, Witness(**witness))
    return None


@contextmanager
def in_memory(given: Model | LazyModel) -> Iterator[Model]:
    """The model, held steady. A lazy one is loaded, and remembered for the next time."""
    note, model = (given._note(), given.load()) if isinstance(given, LazyModel) else (None, given)
    with model.steady():
        # A global hook, say, is a part of this process and not of the checkpoint.
        if isinstance(given, LazyModel) and note and note == given._note() and "state" not in model.identity():
            with suppress(TraceError), replacing(note) as scratch:  # a study needs no cache
                scratch.write_text(json.dumps([model.name, model.identity(), model.splitting, vars(model.witness)]))
        yield model


def _files(name: str, revision: str | None) -> Any:
    """What changes whenever a checkpoint does: its files' sizes and times, or the Hub's commit. None on a failure."""
    from huggingface_hub import hf_hub_download

    try:
        if not Path(name).is_dir():
            return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
        found = {path.name: path.stat() for path in sorted(Path(name).iterdir()) if path.is_file()}
    except Exception:  # loading will say what is wrong
        return None
    if "adapter_config.json" in found:  # its base model lies elsewhere
        return None
    return {name: [stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for name, stat in found.items()}
