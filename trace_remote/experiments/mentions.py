"""Every place where a fact's text names its subject. One that stayed clean would give the subject away."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trace_remote.data.prompts import find_in_any_case
from trace_remote.data.words import FILLERS, WORD, words_of
from trace_remote.models.turns import Span, both_turns

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact


def mentions(fact: Fact, lead_in: str = "") -> list[Span]:
    """In order, the subject's mentions in the prompt followed by this lead-in.

    A prompt of one turn has only the mention that the user marked. A part of the name, such as a surname, counts.
    """
    text, length = fact.prompt + lead_in, len(fact.prompt)
    found = [fact.subject_span]
    searched = [*(both_turns(fact.prompt) or ()), (length, len(text))]
    # "The city of" does not name Mexico City where the prompt asks for a city.
    ordinary = words_of(fact.prompt[: fact.subject_at] + " " + fact.prompt[fact.subject_span[1] :])
    for first, stop in searched:
        piece = text[first:stop]
        whole = [(at, at + len(fact.subject)) for at in find_in_any_case(fact.subject, piece)]
        for start, end in [*whole, *_parts(fact.subject, piece, ordinary)]:
            if all(first + end <= taken[0] or taken[1] <= first + start for taken in found):
                found.append((first + start, first + end))
    return sorted(found)


def _parts(subject: str, text: str, ordinary: set[str]) -> list[Span]:
    """Where some of the subject's words stand in a row. An ordinary word counts only in the subject's letter case."""
    spelt, telling = set(WORD.findall(subject)), words_of(subject) - FILLERS
    found: list[Span] = []
    for word in WORD.finditer(text):
        folded = word[0].casefold()
        if len(folded) > 1 and folded in telling and (word[0] in spelt or folded not in ordinary):
            is_joined = bool(found) and text[found[-1][0] : word.end()].casefold() in subject.casefold()
            found.append((found.pop()[0] if is_joined else word.start(), word.end()))
    return found


def with_subject(fact: Fact, lead_in: str, subject: str) -> tuple[str, str, list[Span]]:
    """The prompt and the lead-in with another subject at every mention, and where the mentions then stand."""
    text, written, spans = fact.prompt + lead_in, "", []
    done, prompt_length = 0, len(fact.prompt)
    for start, end in mentions(fact, lead_in):
        other = _counterpart(text[start:end], fact.subject, subject)
        written += text[done:start] + other
        spans.append((len(written) - len(other), len(written)))
        prompt_length += (len(other) - (end - start)) * (start < len(fact.prompt))
        done = end
    written += text[done:]
    return written[:prompt_length], written[prompt_length:], spans


def _counterpart(mention: str, subject: str, other: str) -> str:
    """What is to the other subject as the mention is to this one: all of it, or as many of its first or last words."""
    if len(mention) == len(subject):
        return other
    words, count = other.split(), len(mention.split())
    return " ".join(words[:count] if subject.casefold().startswith(mention.casefold()) else words[-count:])
