"""The files of a trained editor and of an unfinished training: safetensors, described by JSON in the header."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trace_remote.editing.files import read_header
from trace_remote.errors import TraceError, require_known_format
from trace_remote.writing import replacing

EDITOR = "trace-remote trained editor"
CHECKPOINT = "trace-remote unfinished training"
FORMAT_VERSION = 1


def write(file: Path, kind: str, tensors: dict[str, torch.Tensor], description: dict[str, Any]) -> Path:
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    text = json.dumps(description)
    header = {"format": kind, "format_version": str(FORMAT_VERSION), "description": text}
    with replacing(file) as scratch:
        scratch.write_bytes(safetensors.torch.save(tensors, header | {"checksum": checksum(tensors, text)}))
    return file


def read(file: Path, kind: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    header = _header(file, kind)
    try:
        require_known_format(int(header["format_version"]), FORMAT_VERSION, file)
        tensors = safetensors.torch.load(file.read_bytes())
        if checksum(tensors, header["description"]) != header["checksum"]:
            raise ValueError("the content has changed")
        return tensors, json.loads(header["description"])
    except TraceError:
        raise
    except (KeyError, ValueError) as error:
        raise TraceError(f"{file} is damaged: copy it again, or train the editor again.") from error


def require_replaceable(file: Path) -> None:
    try:
        if file.exists():
            _header(file, EDITOR)
    except TraceError:
        raise TraceError(f"{file} exists and is not a trained editor: name another, so that it is not lost.") from None


def checksum(tensors: dict[str, torch.Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()[:16]


def _header(file: Path, kind: str) -> dict[str, str]:
    header = read_header(file, "editor", "editor's file")
    if header.get("format") != kind:
        raise TraceError(f"{file} is not a trained editor: name a file that `trace-remote train-editor` wrote.")
    return header
