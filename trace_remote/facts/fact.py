"""A fact, and where its subject and object stand in its text."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field

import regex

from trace_remote.errors import TraceError

SLOT = "{}"
MAX_CHARACTERS = 20_000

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

    def __post_init__(self) -> None:
        for name in ("prompt", "subject", "object"):
            value = getattr(self, name)
            if not isinstance(value, str) or not value.strip():
                raise TraceError(f"The {name} is {value!r}: give it as text that is not empty.")
            if len(value) > MAX_CHARACTERS:
                raise TraceError(f"The {name} has {len(value):,} characters: shorten it to {MAX_CHARACTERS:,}.")
            if regex.search(r"[\0\p{Cs}]", value):
                raise TraceError(f"The {name} {value!r} holds a NUL or half a surrogate pair: remove it.")
        subject = self.subject.strip()
        prompt, at = _place(subject, self.prompt.strip(" \t\r\xa0"), self.subject_at)
        cleaned = {"prompt": prompt, "subject": subject, "object": self.object.strip(), "subject_at": at}
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def subject_span(self) -> tuple[int, int]:
        """The subject's characters in the prompt, end excluded."""
        return self.subject_at, self.subject_at + len(self.subject)

    @property
    def text(self) -> str:
        """Prompt and object, joined as natural text would join them."""
        return self.prompt + ("" if _TAKES_NO_SPACE.search(self.prompt) else " ") + self.object

    @property
    def id(self) -> str:
        """A label that depends on the fact's content alone."""
        content = json.dumps([self.prompt, self.subject_span, self.object, self.relation])
        return hashlib.sha256(content.encode()).hexdigest()[:16]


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
