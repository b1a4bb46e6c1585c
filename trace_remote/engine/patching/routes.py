"""Path patching: let a patch act along one route only, and hold every other head at its value in the base run.

A route to the logits takes one pass, in which attention is pinned above the patch and the MLPs are computed afresh.
A route to some heads takes two. The first is the same, and notes the queries, keys or values that those heads get.
The second gives them these in the base run, and lets the rest of the model respond.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from trace_remote.engine.patching.branches import PART, SITES

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch

    from trace_remote.engine.patching.base_runs import BaseRuns
    from trace_remote.engine.patching.branches import Route, Table


def along(
    route: Route, run: Callable[[BaseRuns, Table], torch.Tensor], base: BaseRuns, table: Table, layers: int
) -> torch.Tensor:
    """What `run` gives if each branch, which patches attention in a single layer, acts only along the route."""
    positions = np.arange(table["length"])
    branch, position = np.nonzero((table["start"][:, None] <= positions) & (positions < table["end"][:, None]))
    if not len(branch):
        return run(base, table)
    above, unchanged, zeros = table["birth"][branch] + 1, table["base"][branch] + position, 2 * table["span"]

    def patches(site: str, first: int | np.ndarray, stop: int, codes: int | np.ndarray) -> np.ndarray:
        return np.stack(np.broadcast_arrays(branch, SITES.index(site), position, first, stop, codes), axis=1)

    pinned = [table["patches"], patches("attn", above, layers, unchanged)]
    if not route["receivers"]:
        return run(base, {**table, "patches": np.concatenate(pinned)})

    parts, received = list(table["parts"]), []
    birth = np.full_like(table["birth"], layers)
    for layer, heads in sorted(route["receivers"], reverse=True):
        parts.append((route["part"], heads, False))
        received.append(patches("qkv", layer, layer + 1, PART * len(parts) + zeros + np.arange(len(branch))))
        received[-1] = received[-1][above <= layer]
        birth[table["birth"] < layer] = layer
    # Nothing reads the first pass beyond the last receiver's input.
    last = max(route["receivers"])[0]
    unread = [patches("mlp", last, last + 1, zeros), patches("hidden", last + 1, layers, unchanged)]
    base = {**base, "parts": parts, "inner": dict(base["inner"])}
    table = {**table, "parts": parts}
    run({**base, "is_noting": True}, {**table, "patches": np.concatenate([*pinned, *received, *unread])})
    return run(base, {**table, "birth": birth, "patches": np.concatenate(received)})
