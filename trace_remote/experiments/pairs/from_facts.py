"""Make a pair of a fact, by putting another subject of its relation in its prompt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from trace_remote.data.pair import Pair
from trace_remote.errors import TraceError
from trace_remote.experiments.mentions import with_subject
from trace_remote.experiments.pairs.encoding import encode_pair
from trace_remote.models.turns import both_turns, is_question

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.experiments.pool import Pool
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


def pairs_of(model: Model, fact: Fact, encoding: Encoding, pool: Pool) -> Iterator[Pair]:
    """In a seeded order, every pair whose other subject has as many tokens and another object."""

    def whole(prompt: str, lead_in: str) -> str:
        if lead_in and model.tokens.chat and is_question(prompt):
            return f"{prompt if both_turns(prompt) else f'User: {prompt} Assistant:'} {lead_in.strip()}"
        return prompt + lead_in

    clean = whole(fact.prompt, encoding.lead_in)
    up_to_subject = clean[: clean.index(fact.prompt) + fact.subject_span[1]]
    for other, swapped in pool.swaps(model, fact, encoding):
        is_right_too = {fact.object, *fact.aliases} & {other.object, *other.aliases}
        if is_right_too or swapped.mentions != encoding.mentions:
            continue
        corrupted = whole(*with_subject(fact, encoding.lead_in, other.subject)[:2])
        labels = {"subject": fact.subject if clean.count(fact.subject) == 1 else up_to_subject}
        with suppress(TraceError):
            pair = Pair(clean, corrupted, fact.object, other.object, labels=labels, source=fact.source)
            tokens = encode_pair(model, pair)
            length = len(encoding.prompt)  # the space before a number may follow
            if (tokens.prompt[:length], tokens.corrupted[:length]) == (encoding.prompt, swapped.prompt):
                yield pair
