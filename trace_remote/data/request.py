"""A request to change a fact, with the prompts by which to judge the change."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

from trace_remote.data.fact import Fact, as_text, clean_prompts, is_placeholder, listed
from trace_remote.errors import TraceError
from trace_remote.ids import content_id

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EditRequest(Fact):
    """The fact that a model should hold after an edit, with the prompts by which to judge the edit.

    Args:
        prompt: The words before the object, with `{}` or the subject in them, as in a `Fact`.
        subject: What the fact is about.
        object: The new object, which the model should say after the edit.
        relation: A label to group requests by.
        source: The name of the set that the request was read from.
        subject_at: The subject's character offset in the prompt. It is found for you.
        paraphrases: Other prompts that should also give the new object.
        aliases: Other acceptable answers, as in a `Fact`.
        old: The true object. Without it, an evaluation can tell only whether the model says the new object, and not
            whether the model prefers it to the old one. A placeholder such as `<|endoftext|>` counts as none.
        neighbours: Prompts whose answers should not change, as pairs of prompt and answer. A prompt given alone has
            the answer `old`.
        generation_prompts: Prompts for the edited model to continue, so that its text can be judged.

    Examples:
        >>> tr.EditRequest("{} is located in", "The Louvre", "Rome", old="Paris").text
        'The Louvre is located in Rome'
    """

    old: str = field(default="", kw_only=True)
    neighbours: Sequence[Any] = field(default=(), kw_only=True, repr=False)
    generation_prompts: Sequence[str] = field(default=(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        _require_one("new object", self.object)
        super().__post_init__()
        old = _one_answer("old object", self.old)
        given = self.neighbours.items() if isinstance(self.neighbours, Mapping) else listed(self.neighbours)
        pairs = [_with_answer(neighbour, old) for neighbour in given]
        prompts = clean_prompts("neighbour", [prompt for prompt, _ in pairs])
        cleaned = {
            "old": old,
            "neighbours": tuple(zip(prompts, (answer for _, answer in pairs), strict=True)),
            "generation_prompts": clean_prompts("generation prompt", self.generation_prompts, self.subject),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def id(self) -> str:
        """The request's label in results. It depends on the prompts by which the edit is judged, too."""
        return content_id([super().id, self.old, self.paraphrases, self.neighbours, self.generation_prompts])


def _require_one(name: str, value: Any) -> None:
    if isinstance(value, Sized) and len(answers := listed(value)) > 1:
        raise TraceError(f"The {name} is {value!r:.60}, and an edit is scored on one: write {answers[0]!r:.60}.")


def _one_answer(name: str, value: Any) -> str:
    """The answer as text, or "" if there is none."""
    _require_one(name, value)
    answer = next(iter(listed(value)), "")
    if answer == "" or (isinstance(answer, float) and math.isnan(answer)):
        return ""
    answer = as_text(name, answer).strip()
    return "" if is_placeholder(answer) else answer


def _with_answer(neighbour: Any, old: str) -> tuple[str, str]:
    pair = [neighbour, old] if isinstance(neighbour, str) else listed(neighbour)
    if len(pair) != 2 or pair[0] == "prompt":
        raise TraceError(f"The neighbour {neighbour!r:.60} is not a prompt: write neighbours=[(prompt, answer), ...].")
    if not (answer := _one_answer("neighbour's answer", pair[1])):
        raise TraceError(
            f"The neighbour {pair[0]!r:.60} has no answer: give it one, as in (prompt, answer), or give the old object."
        )
    return pair[0], answer


def without_conflicts(requests: Iterable[EditRequest], *, skip: bool = False) -> list[EditRequest]:
    """Check that no two edit requests contradict each other.

    Two requests conflict if they give different new objects for one prompt, or for one subject and relation.

    Args:
        requests: The edit requests.
        skip: Keep the first request of each conflict and warn of the others, instead of raising an error.

    Returns:
        The requests that are kept, in their order.

    Raises:
        TraceError: If there is a conflict, unless `skip` is set.

    Examples:
        >>> requests = [tr.EditRequest("{} is in", "The Louvre", city) for city in ("Rome", "Oslo")]
        >>> [request.object for request in tr.without_conflicts(requests, skip=True)]
        ['Rome']
    """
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
        groups.setdefault((fact.subject.casefold(), fact.relation, fact.object), []).append(fact)
    merged = []
    for first, *others in groups.values():
        _, *paraphrases = dict.fromkeys(
            prompt for fact in (first, *others) for prompt in (fact.prompt, *fact.paraphrases)
        )
        if paraphrases:
            fields = (first.prompt, first.subject, first.object, first.relation, first.source, first.subject_at)
            aliases = [alias for fact in (first, *others) for alias in fact.aliases]
            merged.append(EditRequest(*fields, paraphrases=paraphrases, aliases=aliases, old=getattr(first, "old", "")))
    if not merged:
        raise TraceError("None of these facts has a paraphrase: add a paraphrases column, or a row for each wording.")
    return merged
