"""Changes to a block's output matrices, made on their activations where the weights can't be written."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from trace_remote.engine.sites import module_at, skip_blocks, skip_head

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout

Change: TypeAlias = tuple[torch.Tensor, ...]
"""What is added to a matrix (out, in): the product of these float32 factors, which are one or two."""
Changes: TypeAlias = dict[str, Change]
"""By the path of the matrix's module."""
Site: TypeAlias = tuple[int, str]
"""A layer, and "attn" or "mlp". Sites sort in the order in which they run."""


def projection_path(layout: Any, site: Site) -> Any:
    return layout[f"{site[1]}_projection"][site[0]]


def product(change: Change) -> torch.Tensor:
    return change[0] if len(change) == 1 else change[0] @ change[1]


def combine(*parts: Changes) -> Changes:
    """The sum of changes, each in the smaller of its two forms."""
    combined: Changes = {}
    for path in dict.fromkeys(path for part in parts for path in part):
        terms = [part[path] for part in parts if path in part]
        rows, columns = terms[0][0].shape[0], terms[0][-1].shape[1]
        if all(len(term) == 2 for term in terms):
            terms = [(torch.cat([term[0] for term in terms], 1), torch.cat([term[1] for term in terms]))]
        is_small = len(terms) == 1 and sum(factor.numel() for factor in terms[0]) <= rows * columns
        combined[path] = terms[0] if is_small else (torch.stack([product(term) for term in terms]).sum(0),)
    return combined


def changed(output: torch.Tensor, keys: torch.Tensor, change: Change) -> torch.Tensor:
    """What a matrix that turned `keys` into `output` would have given with the change."""
    shift = keys.to(output.device, torch.float32)
    for factor in reversed(change):
        shift = torch.nn.functional.linear(shift, factor.to(output.device))
    return (output + shift).to(output.dtype)


def apply_change(model: Any, layout: Layout, site: Site) -> None:
    """Inside a trace, before the site's output is read: make the layout's change to it, if there is one."""
    path = projection_path(layout, site)
    if path in layout.get("changes", {}):
        projection = module_at(model, path)
        keys = projection.input
        projection.output = changed(projection.output, keys, layout["changes"][path])


def apply_changes(model: Any, layout: Layout, first: Site = (0, ""), stop: Site | None = None) -> None:
    """Inside a trace: let the sites from `first` up to `stop` run, with their changes. (layer, "") starts a block."""
    for layer in range(first[0], len(layout["hidden"])):
        for site in ((layer, "attn"), (layer, "mlp")):
            if first <= site and (stop is None or site < stop):
                apply_change(model, layout, site)


def skip_above(model: Any, layout: Layout, layer: int, hidden: torch.Tensor) -> None:
    """Inside a trace: run nothing after this block."""
    skip_blocks(model, layout, range(layer + 1, len(layout["hidden"])), hidden)
    skip_head(model, layout)
