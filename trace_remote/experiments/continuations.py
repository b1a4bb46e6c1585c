"""What a model writes after prompts, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from trace_remote.engine.editing.greedy import write_greedily
from trace_remote.engine.text.generation import Sample, sample_texts
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trace_remote.models.model import Model


def continuations(
    model: Model, prompts: Sequence[str], tokens: int, top_k: int = 1, seed: int = 0, progress: Progress = no_progress
) -> list[str]:
    """That many tokens after each prompt, cut where the model ends its text or its turn. A `top_k` of 1 is greedy."""
    samples, repeats = [], Counter[str]()
    for prompt in prompts:
        start = _encoded(model, prompt, tokens)
        # The draws follow the prompt and not its place in the list, and differ each time that it is repeated.
        draws = [seed, int(content_id(prompt, 8), 16), repeats[prompt]]
        samples.append(Sample(start=start, length=len(start) + tokens, seed=draws))
        repeats[prompt] += 1
    written: list[list[int]] = []
    with model.steady():
        for first in range(0, len(samples), model.facts_at_once):
            progress("writing text", first, len(samples))
            group = samples[first : first + model.facts_at_once]
            written += model.compute(write_greedily, group) if top_k == 1 else model.compute(sample_texts, group, top_k)
    progress("writing text", len(samples), len(samples))
    return [model.tokens.until_special(ids[-tokens:]) for ids in written]


def _encoded(model: Model, prompt: str, tokens: int) -> list[int]:
    start = model.tokens.encode(prompt, len(prompt)).prompt
    if len(start) + tokens > model.tokens.limit:
        raise TraceError(
            f"The prompt {prompt[:40]!r} has {len(start):,} tokens, and {model.name} takes {model.tokens.limit:,} in "
            f"all: ask for at most {model.tokens.limit - len(start):,} more, not {tokens:,}."
        )
    return start
