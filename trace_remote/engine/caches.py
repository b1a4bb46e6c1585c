"""Run the start of some texts once, and keep its keys and values for several passes."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.sites import cache_in
from trace_remote.engine.text.scoring import padded
from trace_remote.engine.tracing import apply_changes, skip_head

if TYPE_CHECKING:
    from collections.abc import Sequence

    from trace_remote.engine.layout import Layout


def left_padded(texts: Sequence[Sequence[int]]) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens and their mask."""
    return padded([text[::-1] for text in texts]).flip(1), padded([[1] * len(text) for text in texts]).flip(1)


def placed(ids: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "use_cache": True}


def cache_of_run(model: Any, layout: Layout) -> Any:
    """Inside a trace: let all blocks run, and give the cache."""
    apply_changes(model, layout)
    skip_head(model, layout)
    return cache_in(model.output)


def forked(named: dict[str, Any]) -> dict[str, Any]:
    """A cache that can grow without the original doing so. They share their tensors."""
    ((name, cache),) = named.items()
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    return {name: fork}
