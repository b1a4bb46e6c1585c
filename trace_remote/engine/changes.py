"""Changes to a block's output matrices, made on their activations where the weights can't be written."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch

Change: TypeAlias = tuple[torch.Tensor, ...]
"""What is added to a matrix (out, in): the product of these float32 factors, which are one or two."""
Changes: TypeAlias = dict[str, Change]
"""By the path of the matrix's module."""
Site: TypeAlias = tuple[int, str]
"""A layer, and "attn" or "mlp". Sites sort in the order in which they run."""


def projection_path(layout: Any, site: Site) -> Any:
    paths = layout.get(f"{site[1]}_projection")
    return paths and paths[site[0]]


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
