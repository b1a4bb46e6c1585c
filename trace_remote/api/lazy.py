"""A model that is loaded only if the store lacks something, so that a finished study costs neither time nor memory.

Runs are filed under the weights' checksum. The cache remembers which one a checkpoint gave when it was last loaded.
"""

from __future__ import annotations

import json
import logging
import os
import platform
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from trace_remote.cache import cache_folder
from trace_remote.data.fact import content_id
from trace_remote.errors import TraceError
from trace_remote.runs.runner import versions
from trace_remote.witness import Witness
from trace_remote.writing import replacing

if TYPE_CHECKING:
    from trace_remote.editing.edit import Edit
    from trace_remote.models.model import Model

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class _NeedsWeightsError(Exception):
    pass


class _Remembered:
    """As much of a model as it takes to find its runs."""

    steady = nullcontext

    def __init__(self, name: str, identity: dict[str, Any], splitting: list[int], witness: dict[str, Any]) -> None:
        self.name, self.splitting, self.witness = name, splitting, Witness(**witness)
        self.identity = lambda: identity

    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsWeightsError


class LazyModel:
    """For `study` and `known_to_all`, which load it only if they have something to compute, and then let it go.

    Args:
        model: A name on the Hugging Face Hub, or a folder.
        edits: Applied once it has been loaded.
        options: Those of `load`.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        *,
        edits: Iterable[Edit] = (),
        **options: Any,
    ) -> None:
        self.name = os.fspath(model)
        self._edits, self._options = tuple(edits), options

    def load(self) -> Model:
        from trace_remote.api.loading import load

        model = load(self.name, **self._options)
        for edit in self._edits:
            edit.apply(model)
        log.info("%s: %d layers, %s, %s path", model.name, model.layers, model.layout["dtype"], model.path)
        return model

    def use(self, work: Callable[[Model], Result]) -> Result:
        """`work(model)`: first with what is remembered of the model, and if that is not enough, with the model."""
        state = self._state()
        if state is None:
            return work(self.load())
        note = cache_folder("checkpoints", f"{content_id(state)}.json")
        if remembered := _read(note):
            with suppress(_NeedsWeightsError):
                return work(cast("Model", remembered))
        model = self.load()
        with model.steady():
            # A global hook, say, is a part of this process and not of the checkpoint.
            if self._state() == state and "state" not in model.identity():
                with suppress(TraceError), replacing(note) as scratch:  # a study needs no cache
                    scratch.write_text(json.dumps([model.name, model.identity(), model.splitting, vars(model.witness)]))
            return work(model)

    def _state(self) -> list[Any] | None:
        """All that decides what `load` would give; None where that can't be told without loading."""
        if any(self._options.get(option) for option in ("remote", "trust_remote_code", "tokenizer", "adapter")):
            return None
        files = _files(self.name, self._options.get("revision"))
        # The default precision depends on whether there is a GPU, which only torch could tell.
        machine = [platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), versions()]
        choices = [self.name, repr(sorted(self._options.items())), [edit.label for edit in self._edits]]
        return [files, machine, choices] if files else None


def with_model(model: Model | LazyModel, work: Callable[[Model], Result]) -> Result:
    return model.use(work) if isinstance(model, LazyModel) else work(model)


def _read(note: Path) -> _Remembered | None:
    try:
        return _Remembered(*json.loads(note.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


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
    return {name: [own.st_ino, own.st_size, own.st_mtime_ns, own.st_ctime_ns] for name, own in found.items()}
