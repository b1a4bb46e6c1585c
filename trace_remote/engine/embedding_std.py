"""Sigma: the spread of a model's token embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.embeddings import read_embeddings
from trace_remote.engine.sites import module_at
from trace_remote.engine.tracing import run_trace, skip_blocks, skip_head

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout


def embedding_spread(model: Any, layout: Layout, ids: list[int]) -> float:
    """One std over every element of the embedding module's output for these tokens."""
    distinct, counts = torch.tensor(ids).unique(return_counts=True)
    embedded = run_trace(model, layout, _embeddings, input_ids=distinct[:, None])
    weights = counts.double() / len(ids)
    mean = weights @ embedded.mean(1)
    return float((weights @ (embedded - mean).square().mean(1)).sqrt())


def _embeddings(model: Any, layout: Layout) -> torch.Tensor:
    embedded = read_embeddings(model, layout)[:, 0].detach().to("cpu", torch.float64, copy=True)
    skip_blocks(model, layout, range(len(layout["hidden"])), module_at(model, layout["hidden"][0]).input)
    skip_head(model, layout)
    return embedded
