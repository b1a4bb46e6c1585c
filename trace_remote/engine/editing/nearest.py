"""The tokens that a model takes to be most like some others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout

CHUNK = 4096


def nearest_tokens(model: Any, layout: Layout, ids: list[int], vocabulary: int, count: int) -> list[list[int]]:
    """For each token, those of the first `vocabulary` whose embeddings have the highest cosine with its own."""
    embedding = model._module.get_submodule(layout["embedding"])
    device = "cpu" if embedding.weight.is_meta else embedding.weight.device

    def embedded(tokens: torch.Tensor) -> torch.Tensor:
        return embedding(tokens.to(device)).float()

    with torch.no_grad():
        wanted = embedded(torch.tensor(ids))
        chunks = map(embedded, torch.arange(vocabulary).split(CHUNK))
        likeness = torch.cat([wanted @ chunk.T / chunk.norm(dim=1).clamp(min=1e-9) for chunk in chunks], dim=1)
    return likeness.topk(min(count, vocabulary)).indices.tolist()
