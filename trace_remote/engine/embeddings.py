"""Read and corrupt the tokens' embeddings, also where the table is sharded.

A tensor-parallel model splits the table by vocabulary, and nnsight can't then hand out the module's output. If the
first block's input is that output times a constant, it serves instead, and the layout has that `embedding_scale`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.sites import first_argument, module_at

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout


def read_embeddings(model: Any, layout: Layout) -> torch.Tensor:
    """Inside a trace: (row, token, width)."""
    if "embedding_scale" in layout:
        return module_at(model, layout["hidden"][0]).input / layout["embedding_scale"]
    return module_at(model, layout["embedding"]).output


def add_noise(model: Any, layout: Layout, noise: torch.Tensor) -> None:
    """Inside a trace: corrupt the embeddings."""
    if "embedding_scale" in layout:
        block = module_at(model, layout["hidden"][0])
        block.input = _added(block.input, noise * layout["embedding_scale"])
    else:
        embedding = module_at(model, layout["embedding"])
        embedding.output = _added(embedding.output, noise)


def _added(clean: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    return (clean + noise.to(clean.device).view_as(clean)).to(clean.dtype)


def has_token_inputs(inputs: tuple[tuple, dict]) -> bool:
    """Whether a block's arguments for two different rows tell these apart, beside its state."""
    others = [*inputs[0], *inputs[1].values()][1:]
    return any(torch.is_tensor(value) and value.shape[:1] == (2,) and not value[0].equal(value[1]) for value in others)


def find_scale(model: Any, layout: Layout, rows: torch.Tensor) -> dict[str, float]:
    """Inside a trace of two different rows: the layout's `embedding_scale`, if the first block's input can serve."""
    inputs = module_at(model, layout["hidden"][0]).inputs
    state = first_argument(inputs)
    if has_token_inputs(inputs):
        return {}
    embedded = module_at(model, layout["embedding"])(rows.to(state.device))
    if embedded.shape != state.shape:
        return {}
    found, wanted = embedded.cpu().double(), state.cpu().double()
    scale = float((found * wanted).sum() / found.square().sum())
    is_scaled = (scale * found - wanted).norm() <= torch.finfo(state.dtype).eps * wanted.norm()
    return {"embedding_scale": scale} if is_scaled else {}
