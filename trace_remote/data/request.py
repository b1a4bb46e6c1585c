"""A request to change a fact, with the prompts by which to judge the change."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from trace_remote.data.fact import Fact, as_text, clean_prompts, is_placeholder, listed
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.validation import require_count

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MultiHop:
    """A question about a chain of facts, whose answer changes once some of those facts are edited.

    The requests that have the same `MultiHop` make up a *case*, as in MQuAKE.

    Args:
        questions: Wordings of the question.
        answers: Its answer after the edits, and any aliases of that answer.
        edits: How many requests the case has.

    Examples:
        >>> chain = tr.MultiHop("The Louvre is in the country of", "Italy")
        >>> tr.EditRequest("{} is located in", "The Louvre", "Rome", multi_hop=chain).multi_hop.answers
        ('Italy',)
    """

    questions: Sequence[str]
    answers: Sequence[str]
    edits: int = 1

    def __post_init__(self) -> None:
        answers = dict.fromkeys(as_text("multi-hop answer", answer).strip() for answer in listed(self.answers))
        object.__setattr__(self, "questions", clean_prompts("multi-hop question", self.questions))
        object.__setattr__(self, "answers", tuple(answers))
        require_count("The number of a case's edits", self.edits, 1000)
        if not (self.questions and self.answers):
            raise TraceError("A multi-hop case needs a question and an answer: give both.")

    @property
    def id(self) -> str:
        """The case's label in results."""
        return content_id(astuple(self))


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
        portability: Other prompts whose answers should change with the edit, each as (prompt, answer) or as
            (prompt, answer, kind).
        multi_hop: A `MultiHop`: a question whose answer should change with this edit and the others of its case.

    Examples:
        >>> tr.EditRequest("{} is located in", "The Louvre", "Rome", old="Paris").text
        'The Louvre is located in Rome'
    """

    old: str = field(default="", kw_only=True)
    neighbours: Sequence[Any] = field(default=(), kw_only=True, repr=False)
    generation_prompts: Sequence[str] = field(default=(), kw_only=True, repr=False)
    portability: Sequence[Any] = field(default=(), kw_only=True, repr=False)
    multi_hop: MultiHop | None = field(default=None, kw_only=True, repr=False)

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
            "portability": _portability(self.portability, self.subject),
        }
        if not isinstance(self.multi_hop, MultiHop | None):
            raise TraceError(f"multi_hop is {self.multi_hop!r:.60}: write tr.MultiHop(questions, answers).")
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def id(self) -> str:
        """The request's label in results. It depends on the prompts by which the edit is judged, too."""
        judged_by = [self.old, self.paraphrases, self.neighbours, self.generation_prompts]
        consequences = [self.portability, self.multi_hop and self.multi_hop.id]
        return content_id([super().id, *judged_by, *filter(None, consequences)])


def _portability(given: Any, subject: str) -> tuple[tuple[str, str, str], ...]:
    items = [listed(item) for item in (given.items() if isinstance(given, Mapping) else listed(given))]
    if odd := [item for item in items if len(item) not in (2, 3)]:
        raise TraceError(f"The portability question {odd[0]!r:.60} is not (prompt, answer) or (prompt, answer, kind).")
    prompts = clean_prompts("portability prompt", [item[0] for item in items], subject)
    return tuple(
        (prompt, as_text("portability answer", answer).strip(), as_text("kind", *kind) if any(kind) else "")
        for prompt, (_, answer, *kind) in zip(prompts, items, strict=True)
    )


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


def zsre_as_in_rome(requests: Iterable[EditRequest]) -> list[EditRequest]:
    """Turn zsRE's requests into those of the ROME and MEMIT papers.

    `read_edits` reads zsRE as EasyEdit does, with the made-up answer `alt` as the new object. Those two papers edit
    the true answer in, and put a question mark after each unrelated question.

    Args:
        requests: What `read_edits` gives for a file of zsRE.

    Returns:
        The requests, each with its true answer as the new object. They have no old object, and no questions that
        follow from the made-up answer.

    Examples:
        >>> record = {"subject": "Lima", "src": "Where is Lima?", "answers": ["Peru"], "alt": "Mali"}
        >>> (request,) = tr.zsre_as_in_rome(tr.read_edits([record | {"loc": "who wrote emma", "loc_ans": "Austen"}]))
        >>> request.text, request.neighbours
        ('Where is Lima? Peru', (('who wrote emma?', 'Austen'),))
    """
    turned = []
    for request in requests:
        if not getattr(request, "old", ""):
            raise TraceError(f"{request!r:.100} has no true answer to edit in: give what read_edits reads from zsRE.")
        neighbours = [(f"{prompt.removesuffix('?')}?", answer) for prompt, answer in request.neighbours]
        turned.append(
            replace(
                request, object=request.old, aliases=(), old="", neighbours=neighbours, portability=(), multi_hop=None
            )
        )
    return turned


def by_case(requests: Iterable[EditRequest]) -> list[list[EditRequest]]:
    """The requests of each multi-hop case together, and every other request alone."""
    groups: dict[Any, list[EditRequest]] = {}
    for request in requests:
        groups.setdefault(request.multi_hop or request.id, []).append(request)
    return list(groups.values())


def with_whole_cases(requests: Sequence[EditRequest]) -> list[EditRequest]:
    """The requests, less the multi-hop questions of any case that lacks some of its edits."""
    cut = {case for first, *others in by_case(requests) if (case := first.multi_hop) and len(others) + 1 < case.edits}
    if cut:
        log.warning("%d multi-hop cases lack some of their requests, so their questions are not scored.", len(cut))
    return [replace(request, multi_hop=None) if request.multi_hop in cut else request for request in requests]


def in_batches(requests: Iterable[EditRequest], size: int) -> list[list[EditRequest]]:
    """Batches of that many requests, or of a few more where a multi-hop case would be split."""
    batches: list[list[EditRequest]] = []
    for case in by_case(requests):
        if not batches or len(batches[-1]) >= size:
            batches.append([])
        batches[-1] += case
    return batches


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
