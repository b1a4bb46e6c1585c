"""A request to change a fact, with the prompts by which to judge the change."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trace_remote.errors import TraceError
from trace_remote.facts.fact import Fact, clean_prompts, content_id, require_text

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EditRequest(Fact):
    """The fact that a model should hold after the edit: its `object` is the new one.

    >>> EditRequest("{} is located in", "The Louvre", "Rome", old="Paris").text
    'The Louvre is located in Rome'
    """

    old: str = field(default="", kw_only=True)
    """The true object. Without it there is no preference to measure, only exact match."""
    neighbours: Sequence[Any] = field(default=(), kw_only=True, repr=False)
    """Prompts whose answer should not change, each with that answer. A prompt alone has the answer `old`."""
    generation_prompts: Sequence[str] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.old:
            require_text("old object", self.old)
        listed = [self.neighbours] if isinstance(self.neighbours, str) else self.neighbours
        pairs = [(neighbour, self.old) if isinstance(neighbour, str) else neighbour for neighbour in listed]
        for _, answer in pairs:
            require_text("neighbours' answer (the old object, as a rule)", answer)
        prompts = clean_prompts("neighbour", [prompt for prompt, _ in pairs])
        cleaned = {
            "old": self.old.strip(),
            "neighbours": tuple(zip(prompts, (answer.strip() for _, answer in pairs), strict=True)),
            "generation_prompts": clean_prompts("generation prompt", self.generation_prompts, self.subject),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def id(self) -> str:
        return content_id([super().id, self.old, self.paraphrases, self.neighbours, self.generation_prompts])


def without_conflicts(requests: Iterable[EditRequest], skip: bool = False) -> list[EditRequest]:
    """Refuse two new objects for one prompt, or for one subject and relation; or with `skip`, keep the first."""
    first: dict[tuple[str, ...], EditRequest] = {}
    kept, conflicts = [], []
    for request in requests:
        questions = [(request.prompt,), *[(request.subject, request.relation)] * bool(request.relation)]
        if rivals := [first[asked] for asked in questions if first.get(asked, request).object != request.object]:
            conflicts.append(f"{rivals[0].text!r} and {request.text!r} conflict")
        else:
            first |= dict.fromkeys(questions, request)
            kept.append(request)
    if conflicts and not skip:
        more = f", as do {len(conflicts) - 3} more pairs" if len(conflicts) > 3 else ""
        raise TraceError(
            f"The requests {'; '.join(conflicts[:3])}{more}: keep the first of each with --skip-bad, or "
            "without_conflicts(requests, skip=True)."
        )
    for conflict in conflicts:
        log.warning("%s: the second is skipped.", conflict)
    return kept


def with_paraphrases(facts: Iterable[Fact]) -> list[EditRequest]:
    """Each fact that has several wordings, once. Facts with one subject, relation and object are wordings of one."""
    groups: dict[tuple[str, ...], list[Fact]] = {}
    for fact in facts:
        groups.setdefault((fact.subject, fact.relation, fact.object), []).append(fact)
    merged = []
    for first, *others in groups.values():
        _, *paraphrases = dict.fromkeys(
            prompt for fact in (first, *others) for prompt in (fact.prompt, *fact.paraphrases)
        )
        if paraphrases:
            fields = (first.prompt, first.subject, first.object, first.relation, first.source, first.subject_at)
            merged.append(EditRequest(*fields, paraphrases=paraphrases, old=getattr(first, "old", "")))
    if not merged:
        raise TraceError("None of these facts has a paraphrase: add a paraphrases column, or a row for each wording.")
    return merged
