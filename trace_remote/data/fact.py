"""A fact, and where its subject and object stand in its text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import regex

from trace_remote.data.prompts import BLANKS, SLOT, UNSPACED, before_mask, find_whole, join, place, slot_in
from trace_remote.errors import TraceError
from trace_remote.ids import content_id

__all__ = ["SLOT", "UNSPACED", "Fact", "find_whole", "join"]

MAX_CHARACTERS = 20_000
MAX_PROMPTS = 200
"""The most paraphrases, neighbours or generation prompts of one fact."""

_NOT_TEXT = regex.compile(r"[\0\p{Cs}]")
_PLACEHOLDER = regex.compile(r"<\|\w+\|>|</s>|<(?:eos|pad|unk|mask)>|\[(?:PAD|UNK|MASK|Y)\]")


def is_placeholder(answer: str) -> bool:
    """Whether it is a special token that stands where no answer is known, as EasyEdit's `<|endoftext|>` does."""
    return bool(_PLACEHOLDER.fullmatch(answer.strip()))


def as_text(name: str, value: Any) -> str:
    """Text that is not empty, or a number written out."""
    if isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value):
        return str(value).removesuffix(".0")
    if not isinstance(value, str) or not value.strip():
        raise TraceError(f"The {name} is {value!r:.60}: give it as text that is not empty.")
    if len(value) > MAX_CHARACTERS:
        raise TraceError(f"The {name} has {len(value):,} characters: shorten it to {MAX_CHARACTERS:,}.")
    if _NOT_TEXT.search(value):
        raise TraceError(f"The {name} {value!r:.60} holds a NUL or half a surrogate pair: remove it.")
    return value


def listed(value: Any) -> list[Any]:
    """One thing or several, as a list."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [] if value is None else [value]


def clean_prompts(name: str, prompts: Any, subject: str = "") -> tuple[str, ...]:
    """Further prompts of a fact. In one that does not name the subject, `{}` stands for it."""
    given = listed(prompts)
    if len(given) > MAX_PROMPTS:
        raise TraceError(f"There are {len(given):,} of the {name}s: keep {MAX_PROMPTS}.")
    cleaned = []
    for prompt in given:
        prompt = before_mask(as_text(name, prompt), subject)
        if subject and (slot := slot_in(prompt, subject)) and not find_whole(subject, prompt.replace(slot, " ")):
            prompt = prompt.replace(slot, subject)
        cleaned.append(prompt.strip(BLANKS))
    return tuple(cleaned)


@dataclass(frozen=True)
class Fact:
    """A prompt that names a subject and is completed by an object.

    Args:
        prompt: The words before the object. A `{}` or `[X]` in them is replaced by the subject, and a mask such as
            `[MASK]` at their end is cut off. For both turns of a chat, write "User: MESSAGE Assistant: OPENING".
        subject: What the fact is about. If the prompt spells it in another letter case, the prompt's spelling is kept.
        object: The answer. If you give a list, its first item is the object and the others become aliases.
        relation: A label to group facts by.
        source: The name of the set that the fact was read from.
        subject_at: The subject's character offset in the prompt. It is found for you.
        paraphrases: Other prompts for the same object.
        aliases: Other acceptable answers, such as "USA" beside the object "United States".

    Examples:
        >>> tr.Fact("The capital of {} is", "France", "Paris").text
        'The capital of France is Paris'
    """

    prompt: str
    subject: str
    object: str
    relation: str = ""
    source: str = field(default="", compare=False, repr=False)
    subject_at: int = field(default=-1, repr=False)
    paraphrases: Sequence[str] = field(default=(), kw_only=True, repr=False, compare=False)
    aliases: Sequence[str] = field(default=(), kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        prompt, subject = as_text("prompt", self.prompt).strip(BLANKS), as_text("subject", self.subject).strip()
        if isinstance(self.object, set | frozenset):
            raise TraceError("The object is a set, which has no first answer: give a list.")
        answers = [as_text("object", answer).strip() for answer in listed(self.object) or [self.object]]
        answers += [as_text("alias", alias).strip() for alias in listed(self.aliases)]
        prompt, at = place(subject, prompt, self.subject_at)
        cleaned = {
            "prompt": prompt,
            "subject": prompt[at : at + len(subject)],
            "subject_at": at,
            "object": answers[0],
            "aliases": tuple(dict.fromkeys(answers))[1:],
            "paraphrases": clean_prompts("paraphrase", self.paraphrases, subject),
        }
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def subject_span(self) -> tuple[int, int]:
        """The subject's characters in the prompt, end excluded."""
        return self.subject_at, self.subject_at + len(self.subject)

    @property
    def text(self) -> str:
        """The prompt, completed by the object."""
        return join(self.prompt, self.object)

    @property
    def id(self) -> str:
        """The fact's label along the `prompt` dimension of results. It depends on the fact's content alone."""
        return content_id([self.prompt, self.subject_span, self.object, self.relation])
