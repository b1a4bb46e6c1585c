"""Patches that leave some of a site as it is: those of heads, queries, keys, values, neurons and edges, and sums."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trace_remote.engine.changes import projection_path
from trace_remote.engine.layout import QKV
from trace_remote.engine.patching.base_runs import look_up, to_device
from trace_remote.engine.patching.branches import PART, is_of_kind
from trace_remote.engine.sites import module_at, state_of, with_state

if TYPE_CHECKING:
    from trace_remote.engine.changes import Site
    from trace_remote.engine.patching.base_runs import BaseRuns


def chosen(base: BaseRuns, codes: np.ndarray, kind: str, size: int) -> np.ndarray:
    """(*codes.shape, size): which heads, neurons or positions each token's code names."""
    parts, where = np.unique(codes.clip(min=0) // PART, return_inverse=True)
    members = np.zeros((len(parts), size), dtype=bool)
    for row, part in enumerate(parts):
        if part and base["parts"][part - 1][0] == kind:
            members[row, [index for index in base["parts"][part - 1][1] if index < size]] = True
    return members[where.reshape(codes.shape)]


def _tokens_with(base: BaseRuns, codes: np.ndarray, kinds: tuple[str, ...]) -> np.ndarray:
    return np.flatnonzero(is_of_kind(base, codes, kinds) if base["parts"] else ())


def _written(
    base: BaseRuns, live: torch.Tensor, record: torch.Tensor, codes: np.ndarray, tokens: np.ndarray, members: np.ndarray
) -> torch.Tensor:
    """`live`, with these tokens patched. `members` is (token, stretch): which equal stretches of its width are."""
    stretches = live.reshape(base["samples"], codes.size, members.shape[1], -1).clone()
    codes, index = codes.ravel()[tokens], to_device(tokens, live)
    before = stretches[:, index]
    values = look_up(base, record, codes % PART).to(live).view_as(before)
    if (is_added := np.array([part[2] for part in base["parts"]])[codes // PART - 1]).any():
        values = torch.where(to_device(is_added, live)[:, None, None], before + values, values)
    stretches[:, index] = torch.where(to_device(members, live)[..., None], values, before)
    return stretches.reshape(live.shape)


def patch_input(model: Any, layout: Any, base: BaseRuns, site: Site, codes: np.ndarray) -> None:
    """Inside a trace: heads' outputs lie side by side in the input of their output matrix, and so do neurons."""
    kind = "heads" if site[1] == "attn" else "neurons"
    if len(tokens := _tokens_with(base, codes, (kind,))):
        path = projection_path(layout, site)
        projection, record = module_at(model, path), base["inner"][path]
        members = chosen(base, codes.ravel()[tokens], kind, layout["heads"] if kind == "heads" else record.shape[1])
        projection.input = _written(base, projection.input, record, codes, tokens, members)


def patch_qkv(model: Any, layout: Any, base: BaseRuns, layer: int, index: int, codes: np.ndarray) -> None:
    """Inside a trace: patch the queries, keys and values that one of attention's input matrices gives."""
    if not len(tokens := _tokens_with(base, codes, QKV)):
        return
    path, stretches = layout["qkv"][layer][index]
    own = codes.ravel()[tokens]
    heads = {kind: chosen(base, own, kind, layout["heads"]) for kind in QKV}
    members = np.stack([heads[kind][:, readers].any(1) for kind, readers in stretches], axis=1)
    if not members.any():
        return
    module = module_at(model, path)
    live = module.output
    if base.get("is_noting"):
        rows = own % PART - 2 * base["span"]  # constants are counted from a record's end
        base["inner"][path] = live.new_zeros(rows.max() + 1, live.shape[-1])
        base["inner"][path][to_device(-1 - rows, live)] = live.reshape(codes.size, -1)[to_device(tokens, live)]
    else:
        module.output = _written(base, live, base["inner"][path], codes, tokens, members)


def add_to_output(model: Any, layout: Any, base: Any, site: Site, codes: np.ndarray) -> None:
    """Inside a trace: add vectors to the output of a block or of one of its terms."""
    layer, name = site
    if len(tokens := _tokens_with(base, codes, (name,))):
        module, everything = module_at(model, layout[name][layer]), np.ones((len(tokens), 1), dtype=bool)
        output = module.output
        summed = _written(base, state_of(output), base[name][layer], codes, tokens, everything)
        module.output = with_state(output, summed)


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
