"""The texts that editing needs, written by the unedited model itself so that nothing has to be downloaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.cache import cache_folder, cached_json
from trace_remote.editing.journal import Step, journal
from trace_remote.engine.text.generation import Sample, sample_texts
from trace_remote.ids import content_id
from trace_remote.progress import Progress, no_progress

if TYPE_CHECKING:
    from trace_remote.models.model import Model

PREFIX_LENGTHS = (5,) * 10 + (10,) * 10
SAMPLE_LENGTH = 40
OPENINGS = (
    "The", "In", "He", "She", "It", "A", "After", "On", "This", "When", "By", "At", "They", "His", "According to",
    "Born in", "During the", "One of the", "Its", "As", "From", "Located in", "The first", "Although",
)  # fmt: skip


def model_cache(model: Model) -> Path:
    """The folder for what follows from the model as it is, edits aside."""
    unrelated = ("edits", "edited_weights", "lead_in")
    identity = {key: value for key, value in model.identity().items() if key not in unrelated}

    def folder(variant: dict[str, Any]) -> Path:
        return cache_folder("models", content_id(identity | variant))

    if not (witness := model.witness):
        return folder({})
    # What an unsigned folder holds can't be checked, and may have come from the model in another state.
    signed = folder(witness.variant(folder, lambda variant: not any(folder(variant).glob("[!.]*"))))
    witness.sign(signed)
    return signed


def remembered(model: Model, name: str, compute: Callable[[], Any]) -> Any:
    """Plain data about the unedited model, computed once."""

    def unedited() -> Any:
        with model.changed(None):
            return compute()

    return cached_json(model_cache(model) / f"{name}.json", unedited)


def _sample(model: Model, lengths: Sequence[int], top_k: int, first: int = 0) -> list[list[int]]:
    tokens = model.tokens
    samples: list[Sample] = [
        {
            "start": tokens.leading + tokens.plain(OPENINGS[index % len(OPENINGS)]),
            "length": min(len(tokens.leading) + length, tokens.limit),
            "seed": [top_k, index],
        }
        for index, length in enumerate(lengths, first)
    ]
    return model.compute(sample_texts, samples, top_k)


def prefixes(model: Model) -> list[str]:
    """Openings to put before a prompt, so that an edit holds wherever the subject stands. The short ones are first."""

    def write() -> list[str]:
        texts = map(model.tokens.text, _sample(model, PREFIX_LENGTHS, 5))
        # A byte that begins a character would come back as three tokens.
        return [" ".join(text.replace("\ufffd", "").split()).rstrip(".,") + ". " for text in texts]

    return remembered(model, "prefixes", write)


def own_text(model: Model, tokens: int, progress: Progress = no_progress) -> list[list[int]]:
    """About that many tokens of the model's own writing."""
    count, step = -(-tokens // SAMPLE_LENGTH), 4 * model.facts_at_once

    def part(first: int) -> Step:
        return {}, _sample(model, [SAMPLE_LENGTH] * min(step, count - first), 500, first)

    def write() -> list[list[int]]:
        texts: list[list[int]] = []
        with journal(model_cache(model), ["text", count, step]) as steps:
            for first in range(0, count, step):
                progress("writing text", first, count)
                texts += steps.step(first, partial(part, first))[1]
        progress("writing text", count, count)
        return texts

    return remembered(model, f"text-{count}", write)
