"""What a model answers when it is left to write: greedily, up to a full stop or a line break."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import regex

from trace_remote.engine.editing.greedy import write_greedily

if TYPE_CHECKING:
    from trace_remote.editing.scoring import Pair
    from trace_remote.engine.text.generation import Sample
    from trace_remote.models.model import Model

ROUNDS = (6, 14, 30)
"""Tokens to write, 50 in all. Only the answers that have not ended go on to the next round."""
_END = regex.compile(r"[\n。]|\.(?!\d)")


def answer_end(text: str, expected: str) -> int | None:
    """Where the answer ends, if it does. A full stop in a number or in the expected answer does not end it."""
    for mark in _END.finditer(text):
        if not expected.casefold().startswith(text[: mark.end()].lstrip(" ").casefold()):
            return mark.start()
        if text[: mark.end()].strip().casefold() == expected.casefold():
            return mark.end()
    return None


def free_answers(model: Model, asked: Sequence[Pair]) -> list[str]:
    """For each pair of a prompt and the expected answer."""
    tokens = model.tokens
    starts = [tokens.encode(prompt, len(prompt)).prompt for prompt, _ in asked]
    unfinished, answers = dict(enumerate(starts)), [""] * len(asked)
    for more in ROUNDS:
        samples: list[Sample] = [
            {"start": ids, "length": min(len(ids) + more, tokens.limit), "seed": [0]} for ids in unfinished.values()
        ]
        written = dict(zip(unfinished, model.compute(write_greedily, samples) if samples else [], strict=True))
        unfinished = {}
        for index, ids in written.items():
            own = ids[len(starts[index]) :]
            text = tokens.until_special(own)
            end = answer_end(text, asked[index][1])
            answers[index] = text[:end].strip()
            # A digit may yet follow a full stop that is the last character.
            if end in (None, len(text) - 1) and text == tokens.spelt(own):
                unfinished[index] = ids
    return answers
