"""Let the model write."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
import torch

from trace_remote.engine.sites import cache_in, module_at, tensor_of, with_tensor
from trace_remote.engine.text.scoring import padded
from trace_remote.engine.tracing import apply_changes, run_trace

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget


class Sample(TypedDict):
    start: list[int]
    length: int
    """In tokens, the start included. No token ends a sample early."""
    seed: list[int]
    """Each has its own draws, so that its text does not depend on the batch."""


def sample_texts(model: Any, layout: Layout, budget: Budget, samples: list[Sample], top_k: int) -> list[list[int]]:
    """Each sample's tokens, each drawn from the `top_k` likeliest."""
    texts = [list(sample["start"]) for sample in samples]
    unfinished = [index for index, sample in enumerate(samples) if len(sample["start"]) < sample["length"]]
    if not unfinished:
        return texts
    order = sorted(unfinished, key=lambda index: len(texts[index]))
    longest = max(samples[index]["length"] for index in order)
    # A cache holds two states of a token for each layer, where a base run holds three and more besides.
    held = 4 * budget["base"] if layout["cache"] else budget["block"]
    # The first pass takes the starts whole.
    rows = min(budget["head"], held // longest, budget["block"] // len(texts[order[-1]]))
    with torch.no_grad():
        for batch in np.array_split(order, -(-len(order) // max(rows, 1))):
            written = _sample_batch(model, layout, [samples[index] for index in batch], top_k)
            for index, text in zip(batch, written, strict=True):
                texts[index] = text
    return texts


def _sample_batch(model: Any, layout: Layout, samples: list[Sample], top_k: int) -> list[list[int]]:
    """All rows advance from the shortest start, a longer one reading its own tokens, so nothing is ever padded."""
    lengths = [sample["length"] for sample in samples]
    ids = padded([sample["start"] + [0] * (max(lengths) - len(sample["start"])) for sample in samples])
    given = torch.tensor([len(sample["start"]) for sample in samples])
    draws = torch.tensor(np.array([np.random.RandomState(sample["seed"]).rand(max(lengths)) for sample in samples]))
    cache: dict[str, Any] = {}
    seen = 0
    for position in range(int(given.min()), max(lengths)):
        inputs = {"input_ids": ids[:, seen:position], "use_cache": layout["cache"], **cache}
        weights, tokens, cache = run_trace(model, layout, _likeliest, top_k, **inputs)
        seen = position if cache else 0
        choice = (weights.cumsum(1) < draws[:, position, None]).sum(1, keepdim=True).clamp(max=weights.shape[1] - 1)
        ids[:, position] = torch.where(position < given, ids[:, position], tokens.gather(1, choice)[:, 0])
    return [row[:length] for row, length in zip(ids.tolist(), lengths, strict=True)]


def _likeliest(model: Any, layout: Layout, top_k: int) -> tuple[torch.Tensor, torch.Tensor, Any]:
    apply_changes(model, layout)
    if "embedding_scale" in layout:  # a sandbox can't take the input of a sharded head
        block = module_at(model, layout["hidden"][-1])
        states = block.output
        block.output = with_tensor(states, tensor_of(states)[:, -1:])
    else:
        head = module_at(model, layout["head"])
        head.input = head.input[:, -1:]
    output = model.output
    logits, tokens = output.logits[:, -1].topk(min(top_k, output.logits.shape[-1]))
    return logits.double().softmax(1).cpu(), tokens.cpu(), cache_in(output)
