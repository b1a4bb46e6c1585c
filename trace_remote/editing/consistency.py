"""What a model answers to each wording of a fact."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.engine.text.generation import Sample, sample_texts
from trace_remote.experiments.measurement import Measurement

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Record

ANSWER_TOKENS = 8


class Consistency(Measurement):
    name = "consistency"
    dims = {"wordings": ("wording",), "answers": ("wording",)}

    def settings(self) -> dict[str, Any]:
        return {"answer_tokens": ANSWER_TOKENS}

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        wordings = {label: [fact.prompt, *fact.paraphrases] for label, fact in facts.items()}
        starts = {
            prompt: model.tokens.encode(prompt, len(prompt)).prompt
            for prompts in wordings.values()
            for prompt in prompts
        }
        labels = list(facts)
        for first in range(0, len(labels), model.facts_at_once):
            group = labels[first : first + model.facts_at_once]
            prompts = [prompt for label in group for prompt in wordings[label]]
            samples: list[Sample] = [
                {
                    "start": starts[prompt],
                    "length": min(len(starts[prompt]) + ANSWER_TOKENS, model.tokens.limit),
                    "seed": [0],
                }
                for prompt in prompts
            ]
            answers = {
                prompt: model.tokens.continuation(starts[prompt], ids)
                for prompt, ids in zip(prompts, model.compute(sample_texts, samples, 1), strict=True)
            }
            yield {
                label: {
                    "old": facts[label].old,
                    "wordings": np.array(wordings[label], dtype=object),
                    "answers": np.array([answers[prompt] for prompt in wordings[label]], dtype=object),
                }
                for label in group
            }
