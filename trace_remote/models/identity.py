"""Tell one set of weights from another, whatever it is called and wherever it lies."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch
from accelerate.utils import has_offloaded_params

_IRRELEVANT = ("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "quantization_config")


def fingerprint(hf: Any) -> str:
    """A checksum of every parameter and of the config, taken where the weights lie, at the speed of memory."""
    digest = hashlib.sha256(json.dumps(_relevant(hf.config.to_diff_dict()), sort_keys=True, default=str).encode())
    for module in hf.modules():
        for name, parameter in module.named_parameters(recurse=False):
            tensor = (
                module._hf_hook.weights_map[name] if parameter.is_meta and has_offloaded_params(module) else parameter
            )
            # Sums by row and by column also notice values that have only moved.
            words = tensor.data.contiguous().view(-1).view(torch.uint8)
            if len(words) % 4 == 0:
                words = words.view(torch.int32)
            columns = next(size for size in (1024, 64, 1) if len(words) % size == 0)
            for axis in (0, 1):
                digest.update(words.view(-1, columns).sum(axis, dtype=words.dtype).cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _relevant(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _relevant(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _IRRELEVANT
    }


def tokenizer_fingerprint(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()[:16]
