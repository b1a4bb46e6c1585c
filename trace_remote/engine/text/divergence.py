"""How far an edit has moved the distribution of the next token. No edit changes the head, so final states tell."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.sites import module_at
from trace_remote.engine.tracing import run_trace, skip_blocks

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget


def divergences(model: Any, layout: Layout, budget: Budget, before: torch.Tensor, after: torch.Tensor) -> list[float]:
    """KL(before ‖ after) in nats, for each pair of final states (text, width)."""
    found: list[float] = []
    step = max(1, budget["head"] // 4)
    with torch.no_grad():
        for pair in zip(before.split(step), after.split(step), strict=True):
            states = torch.cat(pair)
            dummy = torch.zeros(len(states), 1, dtype=torch.long)
            found += run_trace(model, layout, _divergences, states, input_ids=dummy).tolist()
    return found


def _divergences(model: Any, layout: Layout, states: torch.Tensor) -> torch.Tensor:
    layers = len(layout["hidden"])
    states = states.to(module_at(model, layout["hidden"][0]).input)
    skip_blocks(model, layout, range(layers), states[:, None])
    before, after = model.output.logits[:, 0].float().log_softmax(1).chunk(2)
    # A token that the head rules out has no say, although 0 times infinity is NaN.
    terms = (before.exp() * (before - after)).masked_fill(before.isneginf(), 0)
    return terms.sum(1).clamp(min=0).cpu()
