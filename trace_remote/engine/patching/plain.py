"""The plain path: one ordinary batch row for each branch and noise sample. It assumes nothing about attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.functional import pad

from trace_remote.engine.embeddings import add_noise
from trace_remote.engine.patching.base_runs import look_up, to_device
from trace_remote.engine.patching.branches import ALL_SITES, base_refs, replacements, states_at_birth, whole
from trace_remote.engine.patching.parts import add_to_output, cut_edges, patch_input, patch_qkv
from trace_remote.engine.sites import claim, module_at, state_of, with_state
from trace_remote.engine.tracing import apply_change, run_trace, skip_blocks, skip_head

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.base_runs import BaseRuns
    from trace_remote.engine.patching.branches import Table


def run_plain(model: Any, layout: Layout, base: BaseRuns, table: Table, skip: bool) -> torch.Tensor:
    """(sample, read, width): the final states. With `skip`, blocks below the first patch don't run."""
    cuts_edges = any(part[0] == "edges" for part in table["parts"])
    ids = look_up(base, base["ids"], base_refs(table)[:, : table["end"].max()]).flatten(0, 1)[..., 0]
    inputs = {"input_ids": ids}
    if cuts_edges:  # one padding token at the end stops transformers from leaving the mask implicit
        inputs = {"input_ids": pad(ids, (0, 1)), "attention_mask": pad(torch.ones_like(ids), (0, 1))}
    first = int(table["birth"].min()) if skip else 0
    return run_trace(model, layout, _intervene, base, table, first, cuts_edges, **inputs)


def _intervene(model: Any, layout: Any, base: Any, table: Table, first: int, is_padded: bool) -> torch.Tensor:
    def fitted(by_position: np.ndarray, padding: int) -> np.ndarray:
        text = by_position[..., : table["end"].max()]
        return np.concatenate([text, np.full_like(text[..., : int(is_padded)], padding)], axis=-1)

    zeros = 2 * table["span"]
    add_noise(model, layout, look_up(base, base["noise"], fitted(base_refs(table), zeros)))
    hidden = look_up(base, base["hidden"][first], fitted(states_at_birth(table, first), zeros)).flatten(0, 1)
    skip_blocks(model, layout, range(first), hidden)
    for layer in range(first, len(layout["hidden"])):
        codes = dict(zip(ALL_SITES, fitted(replacements(table, layer), -1), strict=False))
        cut_edges(module_at(model, layout["hidden"][layer]), base, codes["attn"])
        for index in range(len(layout["attn_inputs"][layer])):
            patch_qkv(model, layout, base, layer, index, codes["qkv"])
        for module in filter(codes.__contains__, (*layout["terms"][layer], "hidden")):
            if module != "hidden":
                patch_input(model, layout, base, (layer, module), codes[module])
                apply_change(model, layout, (layer, module))
            patched = whole(codes[module]).ravel()
            tokens = np.flatnonzero(patched >= 0)
            if len(tokens):
                values = look_up(base, base[module][layer + (module == "hidden")], patched[tokens])
                overwrite(module_at(model, layout[module][layer]), tokens, values)
            add_to_output(model, layout, base, (layer, module), codes[module])
    if first < len(layout["hidden"]):
        hidden = state_of(module_at(model, layout["hidden"][-1]).output)
    hidden = hidden.reshape(base["samples"], -1, hidden.shape[-1])
    states = hidden[:, to_device(np.flatnonzero(fitted(table["is_read"], False)), hidden)]
    skip_head(model, layout)
    return states


def overwrite(site: Any, tokens: np.ndarray, values: torch.Tensor) -> None:
    """Inside a trace: write `values` (sample, token, width) over those tokens of a module's output."""
    output = site.output
    tensor = claim(state_of(output))
    by_sample = tensor.reshape(len(values), -1, tensor.shape[-1])
    by_sample[:, to_device(tokens, tensor)] = values.to(tensor)
    site.output = with_state(output, by_sample.view_as(tensor))
