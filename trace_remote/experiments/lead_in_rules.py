"""Which words before the object are a lead-in, such as "the city of", and which are another answer or a denial.

ROME's authors took the text up to the object if no other capitalised word came first. The other rules here cover the
cases in which that takes a fact to be known although the model said something else.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import regex

from trace_remote.data.prompts import find_in_any_case, find_whole
from trace_remote.data.words import CASELESS_LETTER, FILLERS, NUMBERS, TURNING, WORD, words_of
from trace_remote.experiments.mentions import mentions
from trace_remote.models.turns import is_question

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact

ABSENT = "the object is not in it"
_SENTENCE_END = regex.compile(r"[.!?…][\p{Pe}\p{Pf}\"'*]*(?=\s|\Z)|[\n;。！？؟।]")
_ANSWER = regex.compile(r"[\p{L}\p{N}](?:[\p{L}\p{N}\p{M}]|(?<=\d)[.,:/](?=\d)|[-&'’](?=[\p{Lu}\d]))*")


class LeadIn(NamedTuple):
    text: str = ""
    """All that stands between the prompt and the object, spaces included. Empty if the fact gets no lead-in."""
    said: str = ""
    """The model's first sentence, if it gives no lead-in."""
    problem: str = ""
    """Why it gives none, unless that is because the object comes at once."""


def lead_in_of(fact: Fact, said: str) -> LeadIn:
    """The lead-in in what the model said after the prompt."""
    names = [(at, at + len(fact.subject)) for at in find_in_any_case(fact.subject, said)]
    for at in find_whole(fact.object, said):
        if fact.object != fact.subject and any(start <= at and at + len(fact.object) <= end for start, end in names):
            continue
        if not said[:at].strip(" "):
            return LeadIn()
        problem = _problem(fact, said[:at])
        return LeadIn(said=said[: at + len(fact.object)], problem=problem) if problem else LeadIn(said[:at])
    return LeadIn(said=said[: _sentence_end(fact, said)], problem=ABSENT)


def is_settled(fact: Fact, said: str) -> bool:
    """Whether no more words could change the fact's lead-in. The last word may be unfinished, so it has no say."""
    whole = said[: max(said.rfind(" "), 0)]
    if lead_in_of(fact, whole).problem != ABSENT:
        return True
    # A stop or a capital may belong to a subject or an object that is still being written, as in "St. Louis".
    if _SENTENCE_END.search(fact.subject + fact.object) or words_of(whole) & words_of(fact.object):
        return False
    return bool(_problem(fact, whole))


def answers_in(fact: Fact, said: str) -> Iterator[Fact]:
    """The fact with each word as its object that could be the model's answer: names and numbers before other words."""
    known = words_of(fact.prompt) | FILLERS | TURNING
    words = [word for word in _ANSWER.findall(said) if not words_of(word) <= known]
    for word in sorted(words, key=lambda word: word[0].islower()):
        if not lead_in_of(answered := replace(fact, object=word), said).problem:
            yield answered


def _masked(fact: Fact, said: str) -> str:
    """Without the subject, whose capitals, digits and stops say nothing about the answer."""
    text = list(fact.prompt + said)
    for start, end in mentions(fact, said):
        text[start:end] = "_" * (end - start)
    return "".join(text)[len(fact.prompt) :]


def _opens_reply(fact: Fact) -> bool:
    return is_question(fact.prompt) or fact.prompt.endswith((":", "\n"))


def _sentence_end(fact: Fact, said: str) -> int:
    masked = _masked(fact, said)
    found = _SENTENCE_END.search(masked, len(masked) - len(masked.lstrip()) if _opens_reply(fact) else 0)
    return found.start() if found else len(said)


def _problem(fact: Fact, before: str) -> str:
    """Why these words before the object are no lead-in; empty if they are one."""
    if _sentence_end(fact, before) < len(before):
        return "a sentence ends before the object"
    prompt, subject, answer = map(words_of, (fact.prompt, fact.subject, fact.object))
    # A rival to a name or a number shows by its capital or its digits. Any word could be a rival to other objects.
    has_telling_form = fact.object[0].isupper() or fact.object[0].isdigit()
    for index, word in enumerate(WORD.findall(_masked(fact, before))):
        folded = word.casefold()
        if folded in prompt or (folded in FILLERS and (not word[0].isupper() or index == 0)):
            continue
        if folded in TURNING:
            return f"{word!r} may deny the object or offer another"
        if any(_has_stem(folded, other) for other in answer - FILLERS):
            return f"{word!r} gives the object away"
        if any(_has_stem(folded, other) for other in subject - FILLERS):
            return f"{word!r} names the subject in another form"
        is_plain = word.islower() and word.isalpha() and folded not in NUMBERS and not CASELESS_LETTER.search(word)
        if not (has_telling_form and is_plain):
            return f"{word!r} comes first, and may be another answer"
    return ""


def _has_stem(word: str, other: str) -> bool:
    """Whether it is the other word, give or take an ending."""
    shorter, longer = sorted((word, other), key=len)
    ending = longer[len(shorter) :]
    return longer.startswith(shorter) and (ending in ("", "s") or len(ending) <= 3 < len(shorter))
