"""The clean and corrupted runs, recorded once: every branch starts from them and takes its values from them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
import torch

from trace_remote.engine.changes import projection_path
from trace_remote.engine.embeddings import add_noise
from trace_remote.engine.patching.branches import ALL_SITES, PART, SITE_OF_PART, spans_of
from trace_remote.engine.sites import module_at, state_of
from trace_remote.engine.tracing import apply_change, run_trace, skip_head

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.branches import Case, Corruption, Table


class BaseRuns(TypedDict):
    """Each tensor is a *record*: (run * case * position, width) with the clean run first; the vectors; and zeros.

    Those of `attn`, `mlp` and `inner` end after the clean run, unless some patch copies from a corrupted one.
    """

    length: int
    span: int
    vectors: list[str]
    parts: list[tuple[str, tuple[int, ...], bool]]
    ids: torch.Tensor
    """The record of the tokens, whose width is 1."""
    samples: int
    noise: torch.Tensor
    hidden: list[torch.Tensor]
    """The input of each block, then the output of the last."""
    attn: list[torch.Tensor]
    mlp: list[torch.Tensor]
    """Any other term of the model has such a key too."""
    inner: dict[str, torch.Tensor]
    """Where parts are patched, by the module's path: its queries, keys or values, or an output matrix's input."""
    attn_inputs: list[list[torch.Tensor]]
    """The outputs of attention's input matrices, if they were asked for."""
    is_noting: NotRequired[bool]
    """Whether patches of queries, keys and values fill `inner` instead of reading it: see `routes.py`."""


def to_device(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    # A blocking copy would make a GPU finish its queue first.
    return torch.from_numpy(np.ascontiguousarray(array)).to(like.device, non_blocking=like.is_cuda)


def look_up(base: BaseRuns, record: torch.Tensor, refs: np.ndarray) -> torch.Tensor:
    """(sample, *refs.shape, width): the recorded states that `refs` name."""
    span = base["span"]
    samples = np.arange(base["samples"]).reshape(-1, *[1] * refs.ndim)
    rows = np.where(refs >= 2 * span, len(record) - 1 - (refs - 2 * span), refs + samples * span * (refs >= span))
    return record.index_select(0, to_device(rows.ravel(), record)).view(*rows.shape, record.shape[-1])


def draw_noise(source: np.random.RandomState, corruption: Corruption, samples: int, width: int) -> torch.Tensor:
    """(sample, token, width): the noise of the source's next samples."""
    return torch.from_numpy(corruption["std"] * source.randn(samples, corruption["end"] - corruption["start"], width))


def run_base(model: Any, layout: Layout, cases: list[Case], table: Table, attn_inputs: bool) -> BaseRuns:
    """Run every case clean, and once for each noise sample, in one batch."""
    samples, length = cases[0]["samples"], table["length"]
    runs = 1 + samples if any(case["corruption"] for case in cases) else 1
    # Padding follows the text, where a causal model can't see it.
    ids = torch.zeros(runs, len(cases), length, dtype=torch.long)
    noise = torch.zeros(runs, len(cases), length, layout["embedding_width"])
    for index, case in enumerate(cases):
        text = case["ids"][: case["reads"][-1] + 1]
        ids[:, index, : len(text)] = torch.tensor(text)
        if corruption := case["corruption"]:
            drawn = corruption.get("noise")
            if drawn is None:
                drawn = draw_noise(np.random.RandomState(corruption["seed"]), corruption, samples, noise.shape[-1])
            # Each corrupted position, and how far it lies from its mention's end.
            places = torch.tensor([(at, at - end) for start, end in spans_of(corruption) for at in range(start, end)])
            is_run = places[:, 0] < length
            positions, from_end = places[is_run].T
            noise[1:, index, positions] = drawn[:, from_end % drawn.shape[1]].to(noise.dtype)
            if subjects := corruption.get("subjects"):
                ids[1:, index, positions] = torch.tensor(subjects)[torch.arange(samples) % len(subjects)][:, is_run]

    patches = table["patches"]
    copied = [ALL_SITES[index] for index in np.unique(patches[patches[:, 5] < 2 * table["span"], 1])]
    is_routed = "route" in cases[0]
    copied += ["attn_inputs"] * attn_inputs + ["attn"] * is_routed
    source = patches[patches[:, 1] > 0, 5] % PART // table["span"]
    kept = None if is_routed or (source == 1).any() else table["span"]
    named = {name: vector for case in cases for name, vector in case.get("vectors", {}).items()}
    vectors = [named[name] for name in reversed(table["vectors"])]
    base: BaseRuns = {
        "ids": _record(ids[..., None]),
        "length": length,
        "samples": samples,
        "span": table["span"],
        "vectors": table["vectors"],
        "parts": table["parts"],
        "noise": _record(noise),
        "hidden": [],
        "attn": [],
        "mlp": [],
        "inner": {},
        "attn_inputs": [],
    }
    wanted = {*copied, *_inner_sites(table)}
    records = run_trace(model, layout, _record_layers, noise, wanted, kept, vectors, input_ids=ids.flatten(0, 1))
    base.update(records)
    return base


def _inner_sites(table: Table) -> set[tuple[int, str]]:
    """The layers and sites of which some heads or neurons are patched."""
    _, _, _, first, stop, code = table["patches"][table["patches"][:, 5] >= PART].T
    spans = {*zip((code // PART - 1).tolist(), first.tolist(), stop.tolist(), strict=True)}
    kinds = [(table["parts"][part][0], range(*layers)) for part, *layers in spans]
    inner = SITE_OF_PART.keys() - {"edges"}
    return {(layer, SITE_OF_PART[kind]) for kind, layers in kinds if kind in inner for layer in layers}


def _record(states: torch.Tensor, vectors: torch.Tensor | None = None, kept: int | None = None) -> torch.Tensor:
    flat = states.reshape(-1, states.shape[-1])[:kept]
    return torch.cat([flat, flat[:0] if vectors is None else vectors.to(flat), torch.zeros_like(flat[:1])])


def _record_layers(
    model: Any, layout: Any, noise: torch.Tensor, wanted: set, kept: int | None, vectors: list[list[float]]
) -> dict[str, Any]:
    """`wanted` has the modules and the inner sites to record, beside every block's output."""
    by_width: dict[int, torch.Tensor] = {}

    def record(states: torch.Tensor, kept: int | None = None) -> torch.Tensor:
        if (width := states.shape[-1]) not in by_width:
            by_width[width] = torch.tensor(np.array([np.resize(vector, width) for vector in vectors])).view(-1, width)
        return _record(states, by_width[width] if vectors else None, kept)

    add_noise(model, layout, noise)
    hidden = [record(state_of(module_at(model, layout["hidden"][0]).input))]
    constants = hidden[0][-1 - len(vectors) :]  # all that is asked of a term which is not recorded
    updates = {name: [constants] * len(layout["hidden"]) for names in layout["terms"] for name in names}
    inner: dict[str, torch.Tensor] = {}
    attn_inputs: list[list[torch.Tensor]] = [[] for _ in layout["hidden"] if "attn_inputs" in wanted]
    for layer, block in enumerate(layout["hidden"]):
        for index, path in enumerate(layout["attn_inputs"][layer]):
            if attn_inputs:
                attn_inputs[layer].append(record(module_at(model, path).output))
            if (layer, "qkv") in wanted:
                site = layout["qkv"][layer][index][0]
                is_recorded = attn_inputs and site == path
                inner[site] = attn_inputs[layer][-1] if is_recorded else record(module_at(model, site).output, kept)
        for module in layout["terms"][layer]:
            if (layer, module) in wanted:
                path = projection_path(layout, (layer, module))
                inner[path] = record(module_at(model, path).input, kept)
            apply_change(model, layout, (layer, module))
            if module in wanted:
                updates[module][layer] = record(state_of(module_at(model, layout[module][layer]).output), kept)
        hidden.append(record(state_of(module_at(model, block).output)))
    skip_head(model, layout)
    return {"hidden": hidden, **updates, "inner": inner, "attn_inputs": attn_inputs}
