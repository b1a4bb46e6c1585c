"""Read any site of an ordinary forward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.changes import projection_path
from trace_remote.engine.layout import QKV
from trace_remote.engine.sites import module_at, state_of
from trace_remote.engine.text.scoring import batches_by_length, padded
from trace_remote.engine.tracing import apply_changes, run_trace, skip_head

if TYPE_CHECKING:
    from collections.abc import Sequence

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget


def read_activations(
    model: Any, layout: Layout, budget: Budget, texts: list[list[int]], site: str, layers: list[int]
) -> list[torch.Tensor]:
    """For each text, (layer, token, width) in float32. Heads lie side by side, with a copy of what they share."""
    found: dict[int, torch.Tensor] = {}
    for batch in batches_by_length([len(text) for text in texts], budget["base"] // 2):
        ids = padded([texts[index] for index in batch])
        with torch.no_grad():
            values = run_trace(model, layout, _copies, site, layers, input_ids=ids).unflatten(1, ids.shape)
        found |= {index: values[:, row, : len(texts[index])].clone() for row, index in enumerate(batch)}
    return [found[index] for index in range(len(texts))]


def _copies(model: Any, layout: Layout, site: str, layers: list[int]) -> torch.Tensor:
    values = torch.stack([value.flatten(0, -2).float().cpu() for value in read_site(model, layout, site, layers)])
    skip_head(model, layout)
    return values


def read_site(model: Any, layout: Any, site: str, layers: Sequence[int]) -> list[torch.Tensor]:
    """Inside a trace: let all blocks run, and give the site's value in these layers.

    The values of "heads" and "neurons" are the model's own tensors, so they have gradients.
    """
    values = []
    for layer in range(len(layout["hidden"])):
        before = {"attn": (layer, "mlp"), "neurons": (layer, "mlp"), "mlp": (layer + 1, ""), "hidden": (layer + 1, "")}
        apply_changes(model, layout, (layer, ""), stop := before.get(site, (layer, "")))
        if layer in layers:
            values.append(_value(model, layout, site, layer))
        apply_changes(model, layout, stop, (layer + 1, ""))
    return values


def _value(model: Any, layout: Any, site: str, layer: int) -> torch.Tensor:
    if site in ("heads", "neurons"):
        return module_at(model, projection_path(layout, (layer, "attn" if site == "heads" else "mlp"))).input
    if site not in QKV:
        return state_of(module_at(model, layout[site][layer]).output).clone()  # a block may add to it in place
    by_head: dict[int, torch.Tensor] = {}
    for path, stretches in layout["qkv"][layer]:
        output = module_at(model, path).output.unflatten(-1, (len(stretches), -1))
        for index, (kind, readers) in enumerate(stretches):
            by_head |= {head: output[..., index, :].clone() for head in readers if kind == site}
    return torch.cat([by_head[head] for head in sorted(by_head)], dim=-1)
