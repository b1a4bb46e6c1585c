"""The plain path: one ordinary batch row for each branch and noise sample. It assumes nothing about attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import nnsight
import numpy as np
import torch

from trace_remote.engine.base import add_noise, look_up, to_device
from trace_remote.engine.branches import MODULES, base_refs, replacements, states_at_birth
from trace_remote.engine.changes import apply_change
from trace_remote.models.sites import claim, module_at, skip_blocks, skip_head, tensor_of, with_tensor

if TYPE_CHECKING:
    from trace_remote.engine.base import Base
    from trace_remote.engine.branches import Table
    from trace_remote.models.layout import Layout


def run_plain(model: Any, layout: Layout, base: Base, table: Table, skip: bool) -> torch.Tensor:
    """(sample, read, width): the final states. With `skip`, blocks below the first patch don't run."""
    ids = base["ids"][table["case"], : table["end"].max()]
    with model.trace(input_ids=ids.repeat(base["samples"], 1), use_cache=False):
        states = nnsight.save(_intervene(model, layout, base, table, int(table["birth"].min()) if skip else 0))
    return states


def _intervene(model: Any, layout: Any, base: Any, table: Table, first: int) -> torch.Tensor:
    length = table["end"].max()
    add_noise(model, layout, look_up(base, base["noise"], base_refs(table)[:, :length]))
    hidden = look_up(base, base["hidden"][first], states_at_birth(table, first)[:, :length]).flatten(0, 1)
    skip_blocks(model, layout, range(first), hidden)
    for layer in range(first, len(layout["hidden"])):
        refs = replacements(table, layer)[:, :, :length].reshape(len(MODULES), -1)
        for module in ("attn", "mlp", "hidden"):
            if module != "hidden":
                apply_change(model, layout, (layer, module))
            patched = refs[MODULES.index(module)]
            tokens = np.flatnonzero(patched >= 0)
            if len(tokens):
                values = look_up(base, base[module][layer + (module == "hidden")], patched[tokens])
                overwrite(module_at(model, layout[module][layer]), tokens, values)
    if first < len(layout["hidden"]):
        hidden = tensor_of(module_at(model, layout["hidden"][-1]).output)
    hidden = hidden.reshape(base["samples"], -1, hidden.shape[-1])
    states = hidden[:, to_device(np.flatnonzero(table["is_read"][:, :length]), hidden)]
    skip_head(model, layout)
    return states


def overwrite(site: Any, tokens: np.ndarray, values: torch.Tensor) -> None:
    """Inside a trace: write `values` (sample, token, width) over those tokens of a module's output."""
    output = site.output
    tensor = claim(tensor_of(output))
    by_sample = tensor.reshape(len(values), -1, tensor.shape[-1])
    by_sample[:, to_device(tokens, tensor)] = values.to(tensor)
    site.output = with_tensor(output, by_sample.view_as(tensor))
