"""Run the same texts again and again while one site's output is being optimised.

Nothing below the site changes from one run to the next, nor anything before the first shifted token. So the lower
blocks run once, and the earlier tokens are kept as keys and values. Needs gradients: on NDIF, a trusted job.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch

from trace_remote.engine.caches import cache_of_run, forked, left_padded, placed
from trace_remote.engine.changes import projection_path
from trace_remote.engine.patching.narrow import run_narrowly
from trace_remote.engine.sites import module_at, tensor_of, with_tensor
from trace_remote.engine.text.scoring import padded
from trace_remote.engine.tracing import (
    apply_change,
    apply_changes,
    leave_out,
    run_trace,
    skip_above,
    skip_blocks,
)

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Protocol

    from trace_remote.engine.changes import Site
    from trace_remote.engine.layout import Layout

    Shift = Callable[[torch.Tensor], torch.Tensor]
    """From the site's keys (row, token, in), starting at each row's `at`, to what is added to its values."""
    Past = tuple[dict[str, Any], torch.Tensor]
    """A cache of earlier tokens' keys and values, and its mask (row, token)."""

    class Rerun(Protocol):
        def __call__(self, shift: Shift, chosen: list[int] | None = None) -> torch.Tensor:
            """The log-probabilities (read, vocabulary) that the `chosen` rows, or else all, give under the shift."""


class ShiftedText(TypedDict):
    ids: list[int]
    opening: int
    """How many of them other requests begin with too."""
    at: int
    """The first position that may be shifted."""
    reads: int
    """How many of the last positions are read."""


def rerunner(model: Any, layout: Layout, site: Site, rows: list[ShiftedText], memo: dict[Any, Any]) -> Rerun:
    """Run what no shift can change.

    `memo` keeps the openings' keys and values for the next call, and must be emptied when the model changes.
    """
    cuts = [row["at"] if layout["cache"] else 0 for row in rows]
    ids = padded([row["ids"][cut:] for row, cut in zip(rows, cuts, strict=True)])
    # Without a cache a row starts before its `at`, so it is turned round for `shift`.
    turns = torch.tensor([row["at"] - cut for row, cut in zip(rows, cuts, strict=True)])[:, None]
    ends = [len(row["ids"]) - cut for row, cut in zip(rows, cuts, strict=True)]
    past = _past(model, layout, rows, memo) if max(cuts) else None
    with torch.no_grad():
        recorded = run_trace(model, layout, _before_site, site, **_arguments(past, ids, torch.ones_like(ids)))
    last = (len(layout["hidden"]) - 1, "mlp")

    def rerun(shift: Shift, chosen: list[int] | None = None) -> torch.Tensor:
        members = chosen or list(range(len(rows)))
        own_ids, turn = ids[members, : max(ends[row] for row in members)], turns[members]
        tokens, by_row = torch.arange(own_ids.shape[1]), torch.arange(len(members))[:, None]
        below, attention, keys, values = (
            [_part(output, ids.shape, chosen, len(tokens)) for output in recorded] if chosen else recorded
        )
        turned_keys = keys.reshape(*own_ids.shape, -1).float()[by_row, (tokens + turn) % len(tokens)]
        added = shift(turned_keys)[by_row, (tokens - turn) % len(tokens)].to(values.device)
        added = added * (tokens >= turn).to(values.device)[..., None]
        shifted = (values + added.view_as(values)).to(values.dtype)
        reads = torch.cat(
            [
                at * len(tokens) + torch.arange(ends[row] - rows[row]["reads"], ends[row])
                for at, row in enumerate(members)
            ]
        )
        own_past = _reordered(past, torch.tensor(chosen)) if past and chosen else past
        arguments = _arguments(own_past, own_ids, torch.ones_like(own_ids))
        is_read = np.isin(np.arange(own_ids.numel()), reads.numpy())
        return run_trace(model, layout, from_site_on, below, attention, shifted, reads, is_read, **arguments)

    def from_site_on(
        model: Any, layout: Layout, below: Any, attention: Any, shifted: Any, reads: torch.Tensor, is_read: np.ndarray
    ) -> torch.Tensor:
        skip_blocks(model, layout, range(site[0]), _copy(below))
        if site[1] == "mlp":
            module_at(model, layout["attn"][site[0]]).skip(_copy(attention))
        module_at(model, projection_path(layout, site)).skip(shifted)
        after = (site[0], "mlp") if site[1] == "attn" else (site[0] + 1, "")
        leave_out(layout, (site[0], ""), after)
        if layout["narrows"] and site < last:
            apply_changes(model, layout, after, last)
            run_narrowly(model, layout, (layout["mlp_entry"][-1], layout["mlp"][-1]), is_read, last)
        else:
            apply_changes(model, layout, after)
        head = module_at(model, layout["head"])
        head.input = head.input.flatten(0, 1)[reads][None]
        return model.output.logits[0].float().log_softmax(1)

    return rerun


def _part(output: Any, shape: torch.Size, rows: list[int], tokens: int) -> Any:
    """A module's output for a batch of that shape, cut down to the first tokens of some rows."""
    if output is None:
        return None
    whole = tensor_of(output)
    part = whole.reshape(*shape, -1)[rows, :tokens]
    return with_tensor(output, part if whole.ndim == 3 else part.flatten(0, 1))


def _reordered(past: Past, order: torch.Tensor) -> Past:
    fork = forked(past[0])
    for cache in fork.values():
        cache.reorder_cache(order)
    return fork, past[1][order]


def _before_site(model: Any, layout: Layout, site: Site) -> tuple[torch.Tensor, Any, torch.Tensor, torch.Tensor]:
    """The input of the site's block, its attention's output if that comes first, and the site's keys and values."""
    layer = site[0]
    apply_changes(model, layout, stop=(layer, ""))
    hidden = module_at(model, layout["hidden"][layer]).input.clone()
    apply_changes(model, layout, (layer, ""), site)
    attention = _copy(module_at(model, layout["attn"][layer]).output) if site[1] == "mlp" else None
    projection = module_at(model, projection_path(layout, site))
    keys = projection.input
    apply_change(model, layout, site)
    values = projection.output.clone()
    skip_above(model, layout, site, hidden)
    return hidden, attention, keys, values


def _copy(output: Any) -> Any:
    """Some blocks add to a module's output in place."""
    return with_tensor(output, tensor_of(output).clone())


def _past(model: Any, layout: Layout, rows: list[ShiftedText], memo: dict[Any, Any]) -> Past | None:
    """Every row's tokens before its `at`: first the distinct openings, then the rest."""
    # Padding between the two would count towards a sliding window.
    splits = [0 if layout["window"] else min(row["opening"], row["at"]) for row in rows]
    by_row = [tuple(row["ids"][:split]) for row, split in zip(rows, splits, strict=True)]
    openings, past = tuple(sorted(set(by_row))), None
    if max(splits):
        if openings not in memo:
            memo.clear()
            memo[openings] = _extended(model, layout, None, openings)
        order = torch.tensor([openings.index(opening) for opening in by_row])
        past = _reordered(memo[openings], order)
    rest = [row["ids"][split : row["at"]] for row, split in zip(rows, splits, strict=True)]
    return _extended(model, layout, past, rest) if any(rest) else past


def _extended(model: Any, layout: Layout, past: Past | None, texts: Sequence[Sequence[int]]) -> Past:
    ids, mask = left_padded(texts)
    arguments = _arguments(past, ids, mask) if past else placed(ids, mask)
    with torch.no_grad():
        return run_trace(model, layout, cache_of_run, **arguments), arguments["attention_mask"]


def _arguments(past: Past | None, ids: torch.Tensor, mask: torch.Tensor) -> dict[str, Any]:
    if past is None:
        return {"input_ids": ids}
    return {**placed(ids, torch.cat([past[1], mask], 1)), **forked(past[0])}
