"""Patches inside attention: of some heads' outputs, or of what a token may attend to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trace_remote.engine.patching.base_runs import look_up, to_device
from trace_remote.engine.patching.branches import PART
from trace_remote.engine.sites import module_at

if TYPE_CHECKING:
    from trace_remote.engine.patching.base_runs import BaseRuns


def chosen(base: BaseRuns, codes: np.ndarray, kind: str, size: int) -> np.ndarray:
    """(*codes.shape, size): which heads, or which positions, each token's code names."""
    members = np.zeros((len(base["parts"]) + 1, size), dtype=bool)
    for row, (part_kind, indices) in enumerate(base["parts"], 1):
        if part_kind == kind:
            members[row, [index for index in indices if index < size]] = True
    return members[codes.clip(min=0) // PART]


def whole(codes: np.ndarray) -> np.ndarray:
    """The refs that replace the module's whole output, or -1."""
    return np.where(codes < PART, codes, -1)


def patch_heads(model: Any, layout: Any, base: BaseRuns, layer: int, codes: np.ndarray) -> None:
    """Inside a trace: heads' outputs lie side by side in the input of attention's output matrix."""
    if not base["parts"]:
        return
    heads = chosen(base, codes.ravel(), "heads", layout["heads"])
    tokens = np.flatnonzero(heads.any(1))
    if not len(tokens):
        return
    projection = module_at(model, layout["attn_projection"][layer])
    joined = projection.input
    by_head = joined.reshape(base["samples"], codes.size, layout["heads"], -1).clone()
    record = base["heads"][layer] if base["heads"] else joined.new_zeros(1, joined.shape[-1])
    values = look_up(base, record, codes.ravel()[tokens] % PART).to(joined).unflatten(2, by_head.shape[2:])
    index = to_device(tokens, joined)
    by_head[:, index] = torch.where(to_device(heads[tokens], joined)[..., None], values, by_head[:, index])
    projection.input = by_head.view_as(joined)


def cut_edges(block: Any, base: BaseRuns, codes: np.ndarray) -> None:
    """Inside a trace of ordinary rows, whose `codes` are (branch, position): hide keys in the block's own mask."""
    length = codes.shape[1]
    cut = chosen(base, codes, "edges", length) if base["parts"] else None
    if cut is None or not cut.any():
        return
    masks = []

    def hide(value: Any) -> Any:
        if not torch.is_tensor(value) or value.ndim != 4 or value.shape[2:] != (length, length):
            return value
        masks.append(value)
        # Whatever marks the future in this model's mask marks a key as unseen.
        return torch.where(to_device(cut, value).repeat(base["samples"], 1, 1)[:, None], value[0, 0, 0, -1], value)

    args, kwargs = block.inputs
    block.inputs = tuple(hide(value) for value in args), {name: hide(value) for name, value in kwargs.items()}
    if not masks:
        raise NotImplementedError("its blocks take no attention mask")
