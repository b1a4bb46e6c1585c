"""Find which columns of attention's input matrices are which head's queries, keys and values.

Families fuse, interleave and share them in many ways, so no layout is assumed. One number at the first of two tokens
is made NaN, and the heads' outputs show what it was. A query spoils its head at that token alone. A key spoils the
heads that read it at the next token too, and a value spoils just one of their columns there.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.layout import QKV
from trace_remote.engine.sites import module_at
from trace_remote.engine.tracing import apply_changes, run_trace, skip_above, skip_blocks, skip_head

if TYPE_CHECKING:
    from trace_remote.engine.layout import Columns, Layout


def find_qkv(model: Any, layout: Layout, candidates: list[list[list[str]]]) -> list[list[Columns]] | None:
    """`Layout.qkv`, from the first of each layer's lists of modules that holds them all; None if none does."""
    sizes = run_trace(model, layout, _sizes, input_ids=torch.tensor([[0, 1]]))
    known: dict[tuple, tuple[int, list] | None] = {}
    found = []
    for layer, (hidden, widths, head_width) in enumerate(sizes):
        block = layout["hidden"][layer]
        build = (head_width, *widths, *(path.removeprefix(block) for paths in candidates[layer] for path in paths))
        if build not in known:
            tries = (_roles(model, layout, layer, paths, hidden, widths, head_width) for paths in candidates[layer])
            known[build] = next(((index, roles) for index, roles in enumerate(tries) if roles), None)
        if (own := known[build]) is None:
            return None
        found.append(list(zip(candidates[layer][own[0]], own[1], strict=True)))
    return found


def _sizes(model: Any, layout: Any) -> list[tuple[torch.Tensor, list[int], int]]:
    """For each layer: its input, the widths of its input matrices' outputs, and a head's width."""
    sizes = []
    for layer, block in enumerate(layout["hidden"]):
        hidden = module_at(model, block).input.clone()
        widths = [module_at(model, path).output.shape[-1] for path in layout["attn_inputs"][layer]]
        joined = module_at(model, layout["attn_projection"][layer]).input
        sizes.append((hidden, widths, joined.shape[-1] // layout["heads"]))
        apply_changes(model, layout, (layer, ""), (layer + 1, ""))
    skip_head(model, layout)
    return sizes


def _roles(
    model: Any, layout: Layout, layer: int, paths: list[str], hidden: torch.Tensor, widths: list[int], head_width: int
) -> list[list[tuple[str, list[int]]]] | None:
    """For each module, what each head-sized stretch of its output is; None unless each head has one of each kind."""
    if not widths or any(width % head_width for width in widths):
        return None
    counts = [width // head_width for width in widths]
    ids = torch.tensor([[0, 1]]).repeat(sum(counts) + 1, 1)
    arguments = (layer, paths, hidden.repeat(len(ids), 1, 1), counts, head_width)
    outputs = run_trace(model, layout, _spoil, *arguments, input_ids=ids)
    if outputs is None:
        return None
    outputs = outputs.reshape(len(ids), 2, layout["heads"], head_width).cpu()
    # Some kernels of attention give zeros for a NaN score.
    spoilt = (~outputs.isfinite() | ((outputs == 0) & (outputs[-1] != 0)))[:-1].sum(3)
    roles = []
    for first, second in spoilt:
        kind = "query" if not second.any() else "value" if second.max() == 1 else "key"
        roles.append((kind, (first if kind == "query" else second).nonzero()[:, 0].tolist()))
    for kind in QKV:
        if sorted(head for own, heads in roles if own == kind for head in heads) != list(range(layout["heads"])):
            return None
    return [roles[sum(counts[:index]) :][:count] for index, count in enumerate(counts)]


def _spoil(
    model: Any, layout: Any, layer: int, paths: list[str], hidden: torch.Tensor, counts: list[int], head_width: int
) -> torch.Tensor | None:
    """The heads' outputs, with one stretch spoilt in each row but the last; None if a module has another shape."""
    skip_blocks(model, layout, range(layer), hidden)
    fits = True
    for index, (path, count) in enumerate(zip(paths, counts, strict=True)):
        module = module_at(model, path)
        output = module.output.clone()
        fits = fits and output.shape == (len(hidden), 2, count * head_width)
        if not fits:
            break
        output[sum(counts[:index]) + torch.arange(count), 0, torch.arange(count) * head_width] = torch.nan
        module.output = output
    projection = module_at(model, layout["attn_projection"][layer])
    outputs = projection.input.clone()
    projection.input = torch.zeros_like(outputs)
    skip_above(model, layout, (layer, "attn"), hidden)
    return outputs if fits else None
