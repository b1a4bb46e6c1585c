"""The inputs of a block's output matrices, called keys."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import torch

from trace_remote.engine.changes import projection_path
from trace_remote.engine.sites import module_at, tensor_of
from trace_remote.engine.text.scoring import batches_by_length, padded
from trace_remote.engine.tracing import apply_change, apply_changes, run_trace, skip_above

if TYPE_CHECKING:
    from trace_remote.engine.changes import Site
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget

STRIPS = 4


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
    """For each site, in their order: the mean of k k^T over every token of the texts. Memory stays flat."""
    sums: dict[Site, torch.Tensor] = {}
    with torch.no_grad():
        for batch in batches_by_length([len(text) for text in texts], min(budget["block"], budget["base"])):
            is_text = padded([[1] * len(texts[index]) for index in batch]).flatten().nonzero()[:, 0]
            ids = padded([texts[index] for index in batch])
            found = run_trace(model, layout, _all_keys, sites, is_text, input_ids=ids)
            for site, keys in zip(sites, found, strict=True):
                columns = keys.float().T.contiguous()
                if site not in sums:
                    sums[site] = columns.new_zeros(len(columns), len(columns))
                # The matrix is symmetric, so only the strips up to its diagonal are multiplied.
                stop = 0
                for strip in columns.chunk(STRIPS):
                    start, stop = stop, stop + len(strip)
                    sums[site][start:stop, :stop] += torch.nn.functional.linear(strip, columns[:stop])
    count = sum(len(text) for text in texts)
    lower = (sums.pop(site).cpu().tril_() / count for site in sites)
    return [half + half.tril(-1).T for half in lower]


def _all_keys(model: Any, layout: Layout, sites: list[Site], tokens: torch.Tensor) -> list[torch.Tensor]:
    keys = []
    reached = (0, "")
    for site in sites:
        apply_changes(model, layout, reached, site)
        keys.append(module_at(model, projection_path(layout, site)).input.flatten(0, -2)[tokens])
        reached = site
    skip_above(model, layout, reached, tensor_of(module_at(model, layout["hidden"][reached[0]]).output))
    return keys
