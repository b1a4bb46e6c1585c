"""The packed path: carry out a schedule on the model's own blocks.

The model is run on a dummy text. That makes it build its mask and rotary tables for every position, in whatever form
it likes them; each block then gets the scheduled states instead, with those tables indexed to match.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from trace_remote.engine.patching.base_runs import look_up, to_device
from trace_remote.engine.patching.branches import first_slot, whole
from trace_remote.engine.patching.narrow import run_narrowly, select
from trace_remote.engine.patching.parts import add_to_output, chosen, patch_input, patch_qkv
from trace_remote.engine.patching.plain import overwrite
from trace_remote.engine.patching.schedule import CONTEXT
from trace_remote.engine.sites import claim, first_argument, module_at, tensor_of, with_first_argument, with_tensor
from trace_remote.engine.tracing import apply_change, run_trace, skip_blocks, skip_head

if TYPE_CHECKING:
    from collections.abc import Iterable

    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.base_runs import BaseRuns
    from trace_remote.engine.patching.schedule import Step


def run_packed(
    model: Any, layout: Layout, base: BaseRuns, steps: Iterable[tuple[Step | None, np.ndarray]], narrow_below: float
) -> torch.Tensor:
    """(sample, read, width): the final states.

    Where a share of less than `narrow_below` of a block's tokens need a product, it is taken for those alone.
    """
    # One padding token at the end stops transformers from leaving the mask implicit.
    is_text = (torch.arange(base["length"] + 1) < base["length"]).long()[None]
    positions = (is_text.cumsum(1) - 1) * is_text
    inputs = {"input_ids": is_text * 0, "attention_mask": is_text, "position_ids": positions}
    return run_trace(model, layout, _intervene, base, steps, narrow_below, **inputs)


def _intervene(
    model: Any, layout: Layout, base: BaseRuns, steps: Iterable[tuple[Step | None, np.ndarray]], narrow_below: float
) -> torch.Tensor:
    dummy = module_at(model, layout["hidden"][0]).input
    computed = None
    for layer, (step, reads) in enumerate(steps):  # noqa: B007 (the last block's reads are the final ones)
        if step is None:
            skip_blocks(model, layout, range(layer, layer + 1), dummy)
            continue
        block = module_at(model, layout["hidden"][layer])
        hidden = _gather(base, layer, computed, step["state"].ravel())
        block.inputs = _packed_inputs(block.inputs, hidden, step, base)
        _run_attention(model, layout, base, layer, step, narrow_below)
        _run_mlp(model, layout, base, layer, step, narrow_below)
        add_to_output(model, layout, base, (layer, "hidden"), step["hidden"])
        output = block.output
        computed = claim(tensor_of(output)).reshape(hidden.shape)
        block.output = with_tensor(output, dummy)
    skip_head(model, layout)
    return _gather(base, len(layout["hidden"]), computed, reads)


def _gather(base: BaseRuns, layer: int, computed: torch.Tensor | None, states: np.ndarray) -> torch.Tensor:
    """(sample, token, width): inputs of block `layer`, from the base runs or from the block before."""
    slots = states - first_slot(base)
    recorded = np.flatnonzero(slots < 0)
    values = look_up(base, base["hidden"][layer], states[recorded])
    if computed is None or len(recorded) == len(states):
        return values
    hidden = select(computed, slots.clip(min=0))
    hidden[:, to_device(recorded, hidden)] = values.to(hidden.device)
    return hidden


def _recorded(base: BaseRuns, record: torch.Tensor, refs: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
    """The tokens that have a ref, and its values."""
    tokens = np.flatnonzero(refs >= 0)
    return tokens, look_up(base, record, refs.ravel()[tokens])


def _run_attention(model: Any, layout: Layout, base: BaseRuns, layer: int, step: Step, narrow_below: float) -> None:
    """Where the base runs' queries, keys and values were kept, context and padding cost it no product."""
    is_recorded = step["state"] < 2 * base["span"]
    is_new = ~is_recorded & (step["base"] >= 0)
    refs, projection = whole(step["attn"]), layout["attn_projection"][layer]
    needed = step["is_wanted"] & (refs < 0)
    if not needed.any():
        is_new &= step["qkv"] >= 0
    for index, path in enumerate(layout["attn_inputs"][layer]):
        if base["attn_inputs"] and is_new.mean() < narrow_below:
            known = _recorded(base, base["attn_inputs"][layer][index], np.where(is_recorded, step["state"], -1))
            run_narrowly(model, layout, (path, path), is_new, known=known)
        patch_qkv(model, layout, base, layer, index, step["qkv"])
    patch_input(model, layout, base, (layer, "attn"), step["attn"])
    if base["attn_inputs"] and projection and needed.mean() < narrow_below:
        run_narrowly(model, layout, (projection, projection), needed, (layer, "attn"))
    else:
        apply_change(model, layout, (layer, "attn"))
    if (refs >= 0).any():
        overwrite(module_at(model, layout["attn"][layer]), *_recorded(base, base["attn"][layer], refs))
    add_to_output(model, layout, base, (layer, "attn"), step["attn"])


def _run_mlp(model: Any, layout: Layout, base: BaseRuns, layer: int, step: Step, narrow_below: float) -> None:
    """Spare it the context, the padding, and the tokens whose output is about to be replaced."""
    site, codes, refs = (layer, "mlp"), step["mlp"].ravel(), whole(step["mlp"])
    needed, patched = step["is_wanted"] & (refs < 0), _recorded(base, base["mlp"][layer], refs)

    def patch_neurons(tokens: np.ndarray | slice) -> None:
        patch_input(model, layout, base, site, codes[tokens])

    if needed.mean() < narrow_below:
        paths = layout["mlp_entry"][layer], layout["mlp"][layer]
        run_narrowly(model, layout, paths, needed, site, patched, patch_neurons)
    else:
        patch_neurons(slice(None))
        apply_change(model, layout, site)
        if len(patched[0]):
            overwrite(module_at(model, layout["mlp"][layer]), *patched)
    add_to_output(model, layout, base, site, codes)


def _packed_inputs(inputs: tuple[tuple, dict], hidden: torch.Tensor, step: Step, base: BaseRuns) -> tuple[tuple, dict]:
    """A block's arguments for the dummy text, made over for the step's rows. They are told apart by shape alone."""
    length = first_argument(inputs).shape[1]
    samples, (rows, slots) = len(hidden), step["position"].shape
    masks = []

    def rearrange(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return type(value)(rearrange(item) for item in value)
        if isinstance(value, dict):
            return {key: rearrange(item) for key, item in value.items()}
        if not torch.is_tensor(value) or value.ndim == 0:
            return value
        if value.shape == (length,):
            return torch.arange(slots, device=value.device)
        if value.shape == (1, 1, length, length):
            cut = chosen(base, step["attn"], "edges", length) if base["parts"] else None
            masks.append(_mask(value[0, 0], step, cut))
            by_row = masks[-1][:, None]
        elif value.shape[:2] == (1, length):
            by_row = value[0][to_device(step["position"], value)]
        else:
            raise NotImplementedError(f"its blocks take a tensor of shape {tuple(value.shape)}, such as an ALiBi bias")
        return by_row.expand(samples, *by_row.shape).flatten(0, 1)

    args, kwargs = rearrange(with_first_argument(inputs, None))  # type: ignore[arg-type]
    if not masks:
        raise NotImplementedError("some of its blocks take no attention mask, as in a recurrent layer")
    return with_first_argument((args, kwargs), hidden.view(samples * rows, slots, -1))


def _mask(natural: torch.Tensor, step: Step, cut: np.ndarray | None) -> torch.Tensor:
    """(row, query, key): the model's own mask, sliding window and all, kept only between slots that belong together.

    `cut` is (row, query, position): the positions that a slot may not attend to.
    """
    fields = np.array([step["position"], step["lineage"], step["base"], step["start"], step["is_key"]])
    position, lineage, base, start, is_key = to_device(fields, natural)[:, :, None, :]
    related = (lineage == lineage.mT) | ((lineage == CONTEXT) & (position < start.mT))
    visible = related & (base == base.mT) & (position < position.mT) & (is_key > 0)
    visible.diagonal(dim1=1, dim2=2).fill_(True)
    if cut is not None:
        visible &= ~to_device(cut, natural).gather(2, position.expand_as(visible))
    hidden_from_view = False if natural.dtype == torch.bool else torch.finfo(natural.dtype).min
    return natural[position.mT, position].masked_fill(~visible, hidden_from_view)
