"""Other facts of a fact's relation, from which swapped subjects and rival objects are drawn."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from trace_remote.data.fact import SLOT, Fact, join
from trace_remote.errors import TraceError
from trace_remote.experiments.mentions import mentions, with_subject
from trace_remote.ids import content_id

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding

MOST_TRIED = 300


def _relation(fact: Fact) -> str:
    return fact.relation or with_subject(fact, "", SLOT)[0]


class Pool:
    def __init__(self, facts: Iterable[Fact] | Pool) -> None:
        listed = list(facts) if isinstance(facts, Iterable) and not isinstance(facts, str) else []
        if not listed or not all(isinstance(fact, Fact) for fact in listed):
            raise TraceError("The pool must be a list of facts, such as tr.read_facts gives.")
        self._facts = dict(sorted({fact.id: fact for fact in listed}.items()))
        self.id = content_id(list(self._facts))
        self._by_relation: dict[str, list[Fact]] = {}
        for fact in self._facts.values():
            self._by_relation.setdefault(_relation(fact), []).append(fact)

    def __iter__(self) -> Iterator[Fact]:
        return iter(self._facts.values())

    def __repr__(self) -> str:
        return f"<{len(self._facts)} facts #{self.id}>"

    def others(self, model: Model, fact: Fact, encoding: Encoding) -> Iterator[Encoding]:
        return (swapped for _, swapped in self.swaps(model, fact, encoding))

    def swaps(self, model: Model, fact: Fact, encoding: Encoding) -> Iterator[tuple[Fact, Encoding]]:
        """In a seeded order, the fact's prompt with other subjects of its relation, each before its other object.

        They keep the fact's own lead-in, so that the texts differ in the subject alone.
        """
        main = mentions(fact, encoding.lead_in).index(fact.subject_span)
        related = self._by_relation.get(_relation(fact), [])
        for index in np.random.default_rng(int(fact.id, 16)).permutation(len(related))[:MOST_TRIED]:
            other = related[index]
            prompt, lead_in, spans = with_subject(fact, encoding.lead_in, other.subject)
            text, span = prompt + lead_in + other.object if lead_in else join(prompt, other.object), spans.pop(main)
            try:
                swapped = model.tokens.encode(text, len(prompt), span, lead_in=lead_in, others=spans)
            except TraceError:
                continue
            if other.subject != fact.subject and swapped.object[0] != encoding.object[0]:
                yield other, swapped
