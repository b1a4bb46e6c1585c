"""What a model's module tree says about it, with no weights and no forward pass."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from trace_remote.engine.layout import Kind, Structure
from trace_remote.errors import TraceError
from trace_remote.models.adapters import base_layer, outer_modules

ROLES = ("blocks", "attn", "mlp", "embedding", "head")
_TERM_NAMES = {
    "per_layer_input": "per_layer",
    "shared_mlp": "shared_(mlp|expert)",
    "mamba": "mamba",
    "attn": "attention",
    "mlp": "mlp|moe|experts|feed_?forward",
}
"""Patterns in a module's name and its class's. The first that matches holds."""


def read_structure(hf: Any, named: Mapping[str, str]) -> Structure:
    """Find the embedding, the blocks and the head, and sort the blocks into kinds."""
    if unknown := sorted(set(named) - set(ROLES)):
        raise TraceError(f"There is no module role {unknown[0]!r}: name any of {', '.join(ROLES)}.")
    modules = dict(hf.named_modules())
    paths = {id(module): path for path, module in modules.items()}
    found = {
        "embedding": named.get("embedding") or paths.get(id(hf.get_input_embeddings())),
        "head": named.get("head") or paths.get(id(hf.get_output_embeddings())),
        "blocks": named.get("blocks") or paths.get(id(_largest_stack(hf))),
    }
    for role, path in found.items():
        if path not in modules:
            raise TraceError(
                f"{type(hf).__name__} has no {role} module{f' at {path!r}' if path else ''}: load a causal language "
                f"model, or give the module's path with modules={{{role!r}: ...}} (--module {role}=PATH)."
            )
    blocks = [f"{found['blocks']}.{name}" for name, _ in modules[found["blocks"]].named_children()]
    kinds: dict[tuple, Kind] = {}
    for layer, path in enumerate(blocks):
        inside = {name: module for name, module in outer_modules(modules[path]) if name}
        kind = kinds.setdefault(
            tuple((name, type(module)) for name, module in inside.items()),
            {
                "layers": [],
                "children": list(inside),
                "weighted": [name for name, module in inside.items() if any(p.ndim > 1 for p in module.parameters())],
                "leaves": [name for name, module in inside.items() if not base_layer(module)._modules],
                "term_names": _term_names(modules[path]),
            },
        )
        kind["layers"].append(layer)
    return {
        "embedding": str(found["embedding"]),
        "head": str(found["head"]),
        "blocks": blocks,
        "kinds": list(kinds.values()),
        "named": dict(named),
        "heads": _attention_heads(hf.config),
        "window": _longest_window(hf.config),
    }


def _term_names(block: nn.Module) -> dict[str, str]:
    names = {}
    for child, module in block.named_children():
        described = f"{child} {type(module).__name__}".lower()
        names[child] = next((name for name, pattern in _TERM_NAMES.items() if re.search(pattern, described)), "")
    # Beside a shared MLP, the routed experts are only a part of what other models call the MLP.
    renamed = {"mlp": "experts"} if "shared_mlp" in names.values() else {}
    return {child: renamed.get(name, name) for child, name in names.items()}


def _longest_window(config: Any) -> int:
    """The longest attention window that the config names and that a packed row could outgrow; else 0."""
    settings = config.get_text_config().to_dict().items()
    sizes = [size for name, size in settings if "window" in name and name != "max_window_layers"]
    return max([0, *(size for size in sizes if isinstance(size, int) and size < 2048)])


def _attention_heads(config: Any) -> int:
    """How many query heads each layer has; 0 if some layer is recurrent or convolutional."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None) or ()
    is_attention = all(kind.endswith("attention") and "linear" not in kind for kind in kinds)
    heads = getattr(text, "num_attention_heads", 0)
    return heads if is_attention and isinstance(heads, int) else 0


def _largest_stack(hf: Any) -> nn.Module | None:
    # Only the decoder is searched: a multimodal model's vision tower is a stack of blocks too.
    for root in (hf.get_decoder(), hf):
        if stacks := [module for module in root.modules() if isinstance(module, nn.ModuleList)]:
            return max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    return None
