"""The edit file: safetensors, with its description as JSON in the header."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from trace_remote.editing.origin import Origin
from trace_remote.engine.changes import Changes
from trace_remote.errors import TraceError, first_line, require_known_format
from trace_remote.writing import replacing

FORMAT = "trace-remote edit"
FORMAT_VERSION = 1


def write(file: Path, changes: Changes, base: Origin, history: list[dict[str, Any]]) -> Path:
    require_replaceable(file)
    tensors = named_factors(changes)
    tensors["sketch"] = torch.stack(list(base.sketch.values()))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "base_model": base.name,
        "base_revision": base.revision,
        "base_dtype": base.dtype,
        "sketched": json.dumps(list(base.sketch)),
        "history": json.dumps(history),
        "checksum": _checksum(tensors),
    }
    with replacing(file) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, metadata))
    return file


def named_factors(changes: Changes) -> dict[str, torch.Tensor]:
    return {f"{name}/{index}": factor for name, change in changes.items() for index, factor in enumerate(change)}


def changes_in(factors: dict[str, torch.Tensor]) -> Changes:
    changes: Changes = {}
    for name in sorted(factors):
        module = name.rpartition("/")[0]
        changes[module] = (*changes.get(module, ()), factors[name])
    return changes


def require_replaceable(file: Path) -> None:
    try:
        if file.exists():
            _metadata(file)
    except TraceError:
        raise TraceError(f"{file} exists and is not an edit file: name another, so that it is not lost.") from None


def read(file: Path) -> tuple[Changes, Origin, list[dict[str, Any]]]:
    metadata = _metadata(file)
    try:
        require_known_format(int(metadata["format_version"]), FORMAT_VERSION, file)
        return _content(metadata, safetensors.torch.load(file.read_bytes()))
    except TraceError:
        raise
    except (KeyError, ValueError) as error:
        raise TraceError(f"{file} is damaged: copy it again, or make the edit again.") from error


def read_header(file: Path, content: str, wanted: str) -> dict[str, str]:
    """Of a safetensors file. `content` and `wanted` are what an error calls it, and the file to name instead."""
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise TraceError(f"Can't read the {content} {file} ({first_line(error)}): name a whole {wanted}.") from error


def _metadata(file: Path) -> dict[str, str]:
    metadata = read_header(file, "edit", "edit file")
    if metadata.get("format") != FORMAT:
        raise TraceError(f"{file} is not an edit: name a file that `trace-remote edit` or Edit.save wrote.")
    return metadata


def _content(
    metadata: dict[str, str], tensors: dict[str, torch.Tensor]
) -> tuple[Changes, Origin, list[dict[str, Any]]]:
    if _checksum(tensors) != metadata["checksum"]:
        raise ValueError("the tensors have changed")
    values = dict(zip(json.loads(metadata["sketched"]), tensors.pop("sketch"), strict=True))
    base = Origin(metadata["base_model"], metadata["base_revision"], metadata["base_dtype"], values)
    return changes_in(tensors), base, json.loads(metadata["history"])


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    return hashlib.sha256(b"".join(tensors[name].numpy().tobytes() for name in sorted(tensors))).hexdigest()[:16]
