"""Tell one set of weights from another, whatever it is called and wherever it lies."""

from __future__ import annotations

import functools
import hashlib
import json
from typing import Any

import torch
from accelerate.utils import has_offloaded_params

from trace_remote.models.adapters import active_values, added_modules

PLAIN = (bool, int, float, str, type(None))
ROW_BYTES = 2**14
_IRRELEVANT = ("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "quantization_config")


def fingerprint(hf: Any) -> str:
    """A checksum of the config and of every saved tensor but adapters', taken where they lie, at memory's speed."""
    digest = hashlib.sha256(json.dumps(_relevant(hf.config.to_diff_dict()), sort_keys=True, default=str).encode())
    sums = functools.cache(tensor_sums)  # a tied matrix is read once
    added = added_modules(hf)
    for module in hf.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is None or module in added or name in module._non_persistent_buffers_set:
                continue
            is_offloaded = tensor.is_meta and has_offloaded_params(module)
            digest.update(tensor_sums(module._hf_hook.weights_map[name]) if is_offloaded else sums(tensor))
    return digest.hexdigest()[:16]


def adapter_fingerprint(hf: Any) -> str:
    """A checksum of the adapters in force; empty if there are none."""
    values = active_values(hf)
    digest = hashlib.sha256()
    for name, value in values.items():
        digest.update(name.encode())
        digest.update(tensor_sums(value) if torch.is_tensor(value) and not value.is_meta else repr(value).encode())
    return digest.hexdigest()[:16] if values else ""


def tensor_sums(tensor: torch.Tensor) -> bytes:
    data = tensor.data.contiguous().view(-1).view(torch.uint8)
    data = data.clone() if data.storage_offset() % 4 else data
    whole = len(data) - len(data) % ROW_BYTES
    rows = data[:whole].view(torch.int32).view(-1, ROW_BYTES // 4)
    # Sums by row and by column also notice values that have only moved.
    sums = [rows.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
    return torch.cat([*sums, data[whole:]]).cpu().numpy().tobytes()


def _relevant(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _relevant(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _IRRELEVANT
    }
