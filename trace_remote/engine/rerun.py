"""Run the same texts again and again while one site's output is being optimised.

Nothing below the site changes from one run to the next, nor anything before the first shifted token. So the lower
blocks run once, and the earlier tokens are kept as keys and values. Needs gradients: on NDIF, a trusted job.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, TypedDict

import nnsight
import torch

from trace_remote.engine.changes import apply_change, apply_changes, projection_path, skip_above
from trace_remote.engine.texts import padded
from trace_remote.models.sites import module_at, skip_blocks, skip_head

if TYPE_CHECKING:
    from collections.abc import Callable

    from trace_remote.engine.changes import Site
    from trace_remote.models.layout import Layout

    Shift = Callable[[torch.Tensor], torch.Tensor]
    """From the site's keys (row, token, in), starting at each row's `at`, to what is added to its values."""


class Row(TypedDict):
    ids: list[int]
    at: int
    """The first position that may be shifted."""
    reads: int
    """How many of the last positions are read."""


def rerunner(model: Any, layout: Layout, site: Site, rows: list[Row]) -> Callable[[Shift], torch.Tensor]:
    """A function from a shift to the log-probabilities (read, vocabulary) that the rows then give."""
    cuts = [row["at"] if layout["cache"] else 0 for row in rows]
    ids = padded([row["ids"][cut:] for row, cut in zip(rows, cuts, strict=True)])
    tokens = torch.arange(ids.shape[1])
    # Each row's tokens from `at` on, then those before it, which are not shifted.
    turn = torch.tensor([row["at"] - cut for row, cut in zip(rows, cuts, strict=True)])[:, None]
    ends = [len(row["ids"]) - cut for row, cut in zip(rows, cuts, strict=True)]
    reads = torch.tensor(
        [(index, read) for index, end in enumerate(ends) for read in range(end - rows[index]["reads"], end)]
    )
    inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
    cache = None
    if max(cuts):
        earlier = padded([row["ids"][:cut][::-1] for row, cut in zip(rows, cuts, strict=True)]).flip(1)
        mask = padded([[1] * cut for cut in cuts]).flip(1)
        with torch.no_grad(), model.trace(**_placed(earlier, mask)):
            cache = nnsight.save(_cache(model, layout))
        inputs = _placed(ids, torch.cat([mask, torch.ones_like(ids)], 1))

    def arguments() -> dict[str, Any]:
        return inputs if cache is None else {**inputs, layout["cache"]: _fork(cache)}

    with torch.no_grad(), model.trace(**arguments()):
        below = nnsight.save(_block_input(model, layout, site[0]))

    def intervene(shift: Shift) -> torch.Tensor:
        skip_blocks(model, layout, range(site[0]), below)
        apply_changes(model, layout, (site[0], ""), site)
        projection = module_at(model, projection_path(layout, site))
        keys = projection.input.detach().reshape(*ids.shape, -1).float()
        apply_change(model, layout, site)
        values = projection.output.detach()
        by_row = torch.arange(len(rows))[:, None]
        added = shift(keys[by_row, (tokens + turn) % len(tokens)])[by_row, (tokens - turn) % len(tokens)]
        added = added.to(values.device) * (tokens >= turn).to(values.device)[..., None]
        projection.output = (values + added.view_as(values)).to(values.dtype)
        apply_changes(model, layout, (site[0], "mlp") if site[1] == "attn" else (site[0] + 1, ""))
        head = module_at(model, layout["head"])
        head.input = head.input[reads[:, 0], reads[:, 1]][None]
        return model.output.logits[0].float().log_softmax(1)

    def rerun(shift: Shift) -> torch.Tensor:
        with model.trace(**arguments()):
            log_p = nnsight.save(intervene(shift))
        return log_p

    return rerun


def _placed(ids: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "use_cache": True}


def _cache(model: Any, layout: Layout) -> Any:
    apply_changes(model, layout)
    skip_head(model, layout)
    return model.output[layout["cache"]]


def _block_input(model: Any, layout: Layout, layer: int) -> torch.Tensor:
    apply_changes(model, layout, stop=(layer, ""))
    hidden = module_at(model, layout["hidden"][layer]).input
    skip_above(model, layout, layer - 1, hidden)
    return hidden


def _fork(cache: Any) -> Any:
    """A cache that can grow without the original doing so. They share their tensors."""
    fork = copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    return fork
