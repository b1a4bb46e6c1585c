"""A fact, and where its subject and object stand in its text."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import regex

from trace_remote.errors import TraceError

SLOT = "{}"
_BLANKS = " \t\r\xa0"
MAX_CHARACTERS = 20_000
MAX_PROMPTS = 200
"""The most paraphrases, neighbours or generation prompts of one fact."""

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\u30fc"
# Korean has spaces, but writes its particles onto the name.
_WORD_CHARACTER = regex.compile(rf"(?![{UNSPACED}\p{{Hangul}}])[\p{{L}}\p{{N}}\p{{M}}]")
_TAKES_NO_SPACE = regex.compile(rf"""(?:[{UNSPACED}\u3000-\u303f\uff00-\uff65\p{{Ps}}\p{{Pi}}\n]|\s["']|\p{{L}}-)\Z""")


def find_whole(name: str, text: str) -> list[int]:
    """Every offset at which `name` stands in `text` as whole words: "India" is not in "Indiana"."""

    def splits_word(at: int) -> bool:
        return 0 < at < len(text) and all(_WORD_CHARACTER.match(character) for character in text[at - 1 : at + 1])

    found = []
    at = text.find(name)
    while at >= 0:
        if not splits_word(at) and not splits_word(at + len(name)):
            found.append(at)
        at = text.find(name, at + 1)
    return found


def join(prompt: str, answer: str) -> str:
    """The two, joined as natural text would join them."""
    return prompt + ("" if _TAKES_NO_SPACE.search(prompt[-2:]) else " ") + answer


def content_id(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def require_text(name: str, value: Any) -> None:
    if not isinstance(value, str) or not value.strip():
        raise TraceError(f"The {name} is {value!r:.60}: give it as text that is not empty.")
    if len(value) > MAX_CHARACTERS:
        raise TraceError(f"The {name} has {len(value):,} characters: shorten it to {MAX_CHARACTERS:,}.")
    if regex.search(r"[\0\p{Cs}]", value):
        raise TraceError(f"The {name} {value!r:.60} holds a NUL or half a surrogate pair: remove it.")


def clean_prompts(name: str, prompts: Sequence[str], subject: str = "") -> tuple[str, ...]:
    """Further prompts of a fact. In one that does not name the subject, `{}` stands for it."""
    listed = [prompts] if isinstance(prompts, str) else list(prompts)
    if len(listed) > MAX_PROMPTS:
        raise TraceError(f"There are {len(listed):,} of the {name}s: keep {MAX_PROMPTS}.")
    for prompt in listed:
        require_text(name, prompt)
    filled = (
        prompt if not subject or find_whole(subject, prompt) else prompt.replace(SLOT, subject) for prompt in listed
    )
    return tuple(prompt.strip(_BLANKS) for prompt in filled)


@dataclass(frozen=True)
class Fact:
    """A prompt that names a subject and is completed by an object.

    >>> Fact("The capital of {} is", "France", "Paris").text
    'The capital of France is Paris'
    """

    prompt: str
    """The words before the object. A `{}` in it is replaced by the subject."""
    subject: str
    object: str
    relation: str = ""
    """A label to group facts by."""
    source: str = field(default="", compare=False, repr=False)
    """The name of the set that the fact was read from."""
    subject_at: int = field(default=-1, repr=False)
    """The subject's character offset in the prompt; found for you."""
    paraphrases: Sequence[str] = field(default=(), kw_only=True, repr=False, compare=False)
    """Other prompts for the same object."""
    aliases: Sequence[str] = field(default=(), kw_only=True, repr=False, compare=False)
    """Other acceptable answers, such as "USA" beside the object "United States"."""

    def __post_init__(self) -> None:
        for name in ("prompt", "subject", "object"):
            require_text(name, getattr(self, name))
        subject = self.subject.strip()
        prompt, at = _place(subject, self.prompt.strip(_BLANKS), self.subject_at)
        cleaned = {"prompt": prompt, "subject": subject, "object": self.object.strip(), "subject_at": at}
        cleaned["paraphrases"] = clean_prompts("paraphrase", self.paraphrases, subject)
        aliases = [self.aliases] if isinstance(self.aliases, str) else list(self.aliases)
        for alias in aliases:
            require_text("alias", alias)
        cleaned["aliases"] = tuple(dict.fromkeys(map(str.strip, [self.object, *aliases])))[1:]
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def subject_span(self) -> tuple[int, int]:
        """The subject's characters in the prompt, end excluded."""
        return self.subject_at, self.subject_at + len(self.subject)

    @property
    def text(self) -> str:
        return join(self.prompt, self.object)

    @property
    def id(self) -> str:
        """A label that depends on the fact's content alone."""
        return content_id([self.prompt, self.subject_span, self.object, self.relation])


def _place(subject: str, prompt: str, at: int) -> tuple[str, int]:
    """The whole prompt, and the subject's offset in it."""
    if at >= 0 and prompt.startswith(subject, at):
        return prompt, at
    braces_are_the_subjects = SLOT in subject and subject in prompt
    if SLOT in prompt and not braces_are_the_subjects:
        if prompt.count(SLOT) > 1:
            raise TraceError(f"The prompt {prompt!r} has several {SLOT}: keep the one that stands for the subject.")
        return prompt.replace(SLOT, subject), prompt.index(SLOT)
    found = find_whole(subject, prompt)
    if len(found) != 1:
        problem = f"is ambiguous: it stands {len(found)} times in" if found else "is not a whole word of"
        raise TraceError(f"The subject {subject!r} {problem} {prompt!r}. Write {SLOT} in its place in the prompt.")
    return prompt, found[0]
