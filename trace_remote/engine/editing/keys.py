"""The inputs of a block's output matrices, called keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch

from trace_remote.engine.changes import projection_path
from trace_remote.engine.matrices import matrix_shape
from trace_remote.engine.portions import portions
from trace_remote.engine.sites import module_at, tensor_of
from trace_remote.engine.text.scoring import batches_by_length, padded
from trace_remote.engine.tracing import apply_change, apply_changes, run_trace, skip_above

if TYPE_CHECKING:
    from trace_remote.engine.changes import Site
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget

STRIPS = 8


class Reading(TypedDict):
    """A site at the last token of some texts. Each is (group of texts, ...): the group's mean, in float32."""

    key: torch.Tensor
    value_norm: torch.Tensor
    """The size of the matrix's output."""
    gain: torch.Tensor
    """How much larger the module's update is than that output: 1, unless the block rescales it."""
    state: torch.Tensor
    """The residual stream, once the update has been added."""


def read_site(model: Any, layout: Layout, budget: Budget, groups: list[list[list[int]]], site: Site) -> Reading:
    texts = [text for group in groups for text in group]
    owner = torch.tensor([index for index, group in enumerate(groups) for _ in group])
    share = 1 / owner.bincount()[owner]
    means: Any = {}
    with torch.no_grad():
        for batch in batches_by_length([len(text) for text in texts], budget["block"]):
            ids = padded([texts[index] for index in batch])
            last = torch.tensor([row * ids.shape[1] + len(texts[index]) - 1 for row, index in enumerate(batch)])
            for name, values in run_trace(model, layout, _read, site, last, input_ids=ids).items():
                if name not in means:
                    means[name] = torch.zeros(len(groups), values.shape[1])
                means[name].index_add_(0, owner[batch], values * share[batch, None])
    return means


def _read(model: Any, layout: Any, site: Site, tokens: torch.Tensor) -> Reading:
    def at_tokens(states: Any) -> torch.Tensor:
        return tensor_of(states).flatten(0, -2)[tokens].float().cpu()

    layer, module = site
    block, projection = module_at(model, layout["hidden"][layer]), module_at(model, projection_path(layout, site))
    apply_changes(model, layout, stop=(layer, ""))
    before = at_tokens(block.input)
    apply_changes(model, layout, (layer, ""), site)
    key = at_tokens(projection.input)
    apply_change(model, layout, site)
    value_norm = at_tokens(projection.output).norm(dim=1, keepdim=True).clamp(min=1e-12)
    update = layout["update_scale"] * at_tokens(module_at(model, layout[module][layer]).output)
    hidden = tensor_of(block.output)
    state = at_tokens(hidden) if module == "mlp" else before + update
    skip_above(model, layout, site, hidden)
    return {"key": key, "value_norm": value_norm, "gain": update.norm(dim=1, keepdim=True) / value_norm, "state": state}


def second_moments(
    model: Any, layout: Layout, budget: Budget, texts: list[list[int]], sites: list[Site]
) -> list[torch.Tensor]:
    """For each site, in their order: the mean of k k^T over every token of the texts. Memory stays flat.

    If the budget has no room for all the sites, the texts are run again for the rest.
    """
    tokens = min(budget["block"], budget["base"])
    widths = [matrix_shape(module_at(model, projection_path(layout, site))._module)[1] for site in sites]
    sizes = [4 * width * (width + tokens) for width in widths]
    room = budget.get("moment_bytes", sum(sizes))
    with torch.no_grad():
        return [mean for cut in portions(sizes, room) for mean in _moments(model, layout, tokens, texts, sites[cut])]


def _moments(model: Any, layout: Layout, tokens: int, texts: list[list[int]], sites: list[Site]) -> list[torch.Tensor]:
    sums: dict[Site, torch.Tensor] = {}
    for batch in batches_by_length([len(text) for text in texts], tokens):
        is_text = padded([[1] * len(texts[index]) for index in batch]).flatten().nonzero()[:, 0]
        ids = padded([texts[index] for index in batch])
        found = run_trace(model, layout, _all_keys, sites, is_text, input_ids=ids)
        for site in sites:
            columns = found.pop(0).T.contiguous().float()
            if site not in sums:
                sums[site] = columns.new_zeros(len(columns), len(columns))
            # The matrix is symmetric, so only the strips up to its diagonal are multiplied.
            for strip in _strips(len(columns)):
                sums[site][strip, : strip.stop] += torch.nn.functional.linear(columns[strip], columns[: strip.stop])
    count = sum(len(text) for text in texts)
    return [_mirrored(sums.pop(site).tril_().div_(count)).cpu() for site in sites]


def _strips(width: int) -> list[slice]:
    step = -(-width // STRIPS)
    return [slice(start, start + step) for start in range(0, width, step)]


def _mirrored(lower: torch.Tensor) -> torch.Tensor:
    """Fill the upper triangle from the lower, in place: a whole copy might not fit."""
    for strip in _strips(len(lower)):
        lower[: strip.stop, strip] += lower[strip, : strip.stop].tril(strip.start - 1).T
    return lower


def _all_keys(model: Any, layout: Layout, sites: list[Site], tokens: torch.Tensor) -> list[torch.Tensor]:
    keys = []
    reached = (0, "")
    for site in sites:
        apply_changes(model, layout, reached, site)
        keys.append(module_at(model, projection_path(layout, site)).input.flatten(0, -2)[tokens])
        reached = site
    skip_above(model, layout, reached, tensor_of(module_at(model, layout["hidden"][reached[0]]).output))
    return keys
