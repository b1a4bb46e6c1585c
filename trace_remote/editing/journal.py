"""The finished steps of long work, kept in the cache until it ends, so that it goes on after a kill."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from trace_remote.ids import content_id
from trace_remote.writing import replacing

FORMAT_VERSION = 1
type Step = tuple[dict[str, torch.Tensor], Any]
"""Tensors by name, and plain data."""


class Journal:
    """Without a folder, nothing is kept."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def read(self, key: Any) -> Step | None:
        with suppress(OSError, SafetensorError, KeyError, ValueError):
            tensors = safetensors.torch.load(self._file(key).read_bytes()) if self._folder else {}
            if int(tensors.pop("format_version")) == FORMAT_VERSION:  # a step in another format is done again
                data = json.loads(tensors.pop("data").numpy().tobytes())
                return tensors, data
        return None

    def step(self, key: Any, compute: Callable[[], Step]) -> Step:
        """The result of `compute`, which runs unless it has done so before."""
        if (found := self.read(key)) is not None:
            return found
        tensors, data = compute()
        if self._folder:
            content = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            content["data"] = torch.frombuffer(bytearray(json.dumps(data).encode()), dtype=torch.uint8)
            with replacing(self._file(key)) as scratch:
                scratch.write_bytes(safetensors.torch.save(content | {"format_version": torch.tensor(FORMAT_VERSION)}))
        return tensors, data

    def _file(self, key: Any) -> Path:
        assert self._folder is not None
        return self._folder / f"{content_id(key)}.safetensors"


@contextmanager
def journal(cache: Path, work: Any) -> Iterator[Journal]:
    """That of the work so described. It is removed unless the work is interrupted."""
    folder = cache / f"unfinished-{content_id(work)}"
    yield Journal(folder)
    shutil.rmtree(folder, ignore_errors=True)
