"""Write a few tokens greedily after starts of unlike lengths, in as many passes as there are tokens to write.

`sample_texts` never pads, so it spends a pass on every token by which the starts differ. On a CPU, a pass over two
tokens costs as much as one over fifteen.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from trace_remote.engine.caches import left_padded, placed
from trace_remote.engine.text.generation import _likeliest, sample_texts
from trace_remote.engine.text.scoring import batches_by_length
from trace_remote.engine.tracing import run_trace

if TYPE_CHECKING:
    from trace_remote.engine.layout import Layout
    from trace_remote.engine.patching.cases import Budget
    from trace_remote.engine.text.generation import Sample


def write_greedily(model: Any, layout: Layout, budget: Budget, samples: list[Sample]) -> list[list[int]]:
    """What `sample_texts` gives with a `top_k` of 1."""
    if not layout["cache"]:
        return sample_texts(model, layout, budget, samples, 1)
    texts = [list(sample["start"]) for sample in samples]
    lengths = [sample["length"] for sample in samples]
    for batch in batches_by_length(lengths, min(budget["block"], budget["base"], budget["head"] * min(lengths))):
        ids, mask = left_padded([texts[index] for index in batch])
        cache: dict[str, Any] = {}
        for _ in range(max(lengths[index] - len(texts[index]) for index in batch)):
            with torch.no_grad():
                _, ids, cache = run_trace(model, layout, _likeliest, 1, **placed(ids, mask), **cache)
            for index, token in zip(batch, ids[:, 0].tolist(), strict=True):
                texts[index].append(token)
            # A finished row stays at its last position, which may be the last that the model has.
            goes_on = torch.tensor([[int(len(texts[index]) < lengths[index])] for index in batch])
            mask = torch.cat([mask, goes_on], 1)
    return [text[:length] for text, length in zip(texts, lengths, strict=True)]
