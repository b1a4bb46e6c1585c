"""Two prompts to patch between, and the answers that tell them apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import takewhile
from numbers import Integral
from typing import Any

import regex

from trace_remote.data.fact import Fact, as_text, listed
from trace_remote.data.prompts import BLANKS, find_whole, join
from trace_remote.errors import TraceError
from trace_remote.ids import content_id
from trace_remote.validation import as_flag

MAX_ANSWERS = 200
MAX_LABELS = 50
_TAKEN = regex.compile(r"all|changed|last|start|after .*|-?\d+")
"""These name tokens in every pair, so no label may take them."""


@dataclass(frozen=True)
class Pair:
    """Two prompts that differ in a few tokens: one calls for the answer, and the other for the foil.

    The prompts must have equally many tokens, which is checked when a model runs them.

    Args:
        clean: The prompt that the answer suits.
        corrupted: The prompt that it does not suit.
        answer: The right continuation of the clean prompt, of any length. A list is a set of right answers.
        foil: The wrong continuation that the answer is compared with, or a list of them.
        labels: Names for tokens, by which pairs of different templates are averaged. Give each name some words of the
            clean prompt, which stand for their last token; or give it a token's index.
        space: Whether a space stands between the prompts and the answers. Turn it off where the answer completes a
            word or a number.
        source: The name of the file that the pair was read from.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> pair.answers, pair.subject
        (('Paris',), 'France')
        >>> clean = "When Ann and Bob met, Ann smiled at"
        >>> corrupted = "When Ann and Bob met, Bob smiled at"
        >>> tr.Pair(clean, corrupted, "Bob", "Ann", labels={"first": "When Ann", "again": ", Ann"}).labels["again"]
        ', Ann'
    """

    clean: str
    corrupted: str
    answer: Any
    foil: Any
    _: KW_ONLY
    labels: Mapping[str, str | int] = field(default_factory=dict, hash=False)
    space: bool = True
    source: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        cleaned: dict[str, Any] = {"space": as_flag("space", self.space)}
        for name in ("clean", "corrupted"):
            cleaned[name] = as_text(f"{name} prompt", getattr(self, name)).strip(BLANKS)
        cleaned |= {name: _answers(name, getattr(self, name)) for name in ("answer", "foil")}
        edges = [str(self.clean)[-1], *(str(text)[:1] for text in (*listed(self.answer), *listed(self.foil)))]
        if not self.space and " " in edges:
            raise TraceError(
                f"There is a space between {self.clean!r:.200} and its answer: remove it, or set space=True."
            )
        vars(self).update(cleaned)
        if self.clean == self.corrupted:
            raise TraceError(f"The clean and the corrupted prompt are both {self.clean!r:.200}: change one.")
        if both := [text for text in self.answers if text in self.foils]:
            raise TraceError(f"{both[0]!r:.60} is both an answer and a foil of {self.clean!r:.200}: keep it as one.")
        vars(self)["labels"] = self._checked_labels()

    def _checked_labels(self) -> dict[str, str | int]:
        if not isinstance(self.labels, Mapping) or len(self.labels) > MAX_LABELS:
            raise TraceError(f"The labels are {self.labels!r:.60}: give a dict of up to {MAX_LABELS} names and words.")
        labels: dict[str, str | int] = {}
        for given, place in self.labels.items():
            name = as_text("label", given).strip()
            if _TAKEN.fullmatch(name):
                raise TraceError(f"The label {name!r} already stands for some tokens: choose another name.")
            is_index = isinstance(place, Integral) and not isinstance(place, bool)
            labels[name] = int(place) if is_index else as_text(f"place of the label {name!r}", place).strip()
            if not is_index:
                self.end_of(str(labels[name]))
        return dict(sorted(labels.items()))

    def end_of(self, words: str) -> int:
        """The offset in the clean prompt at which a label's words end.

        :meta private:
        """
        found = find_whole(words, self.clean)
        if len(found) != 1:
            problem = f"stand {len(found)} times in" if found else "are not whole words of"
            remedy = "add the words before the one that you mean" if found else "copy them from it"
            raise TraceError(f"A label's words {words!r:.60} {problem} {self.clean!r:.200}: {remedy}.")
        return found[0] + len(words)

    def completed(self, prompt: str, answer: str) -> str:
        """:meta private:"""
        return join(prompt, answer) if self.space else prompt + answer

    @property
    def answers(self) -> tuple[str, ...]:
        """The answer, or all of them."""
        return tuple(listed(self.answer))

    @property
    def foils(self) -> tuple[str, ...]:
        """The foil, or all of them."""
        return tuple(listed(self.foil))

    @property
    def id(self) -> str:
        """The pair's label along the `prompt` dimension of results. It depends on the pair's content alone."""
        sets = [sorted(self.answers), sorted(self.foils)]
        return content_id(["pair", self.clean, self.corrupted, *sets, list(self.labels.items()), self.space])

    @property
    def subject(self) -> str:
        """The clean prompt's words from the first that differs to the last."""
        return self.clean[slice(*self._changed)]

    @property
    def _changed(self) -> tuple[int, int]:
        clean, corrupted = (regex.findall(r"(?s)\w+|.", prompt) for prompt in (self.clean, self.corrupted))
        first = min(_shared(clean, corrupted), len(clean) - 1)
        after = min(_shared(clean[::-1], corrupted[::-1]), len(clean) - first - 1)
        return len("".join(clean[:first])), len("".join(clean[: len(clean) - after]))

    @property
    def fact(self) -> Fact:
        """The clean prompt and its answer as a `Fact`, whose subject is the words that differ."""
        return Fact(self.clean, self.subject, self.answer, source=self.source, subject_at=self._changed[0])

    # Results give a pair the coordinates that a fact has.
    prompt = property(lambda self: self.clean, doc=":meta private:")
    object = property(lambda self: " | ".join(self.answers), doc=":meta private:")
    relation = property(lambda self: "", doc=":meta private:")


def _shared(first: list[str], second: list[str]) -> int:
    """How many items they begin with alike."""
    return len(list(takewhile(lambda both: both[0] == both[1], zip(first, second, strict=False))))


def _answers(name: str, given: Any) -> str | tuple[str, ...]:
    items = sorted(given, key=str) if isinstance(given, set | frozenset) else listed(given) or [given]
    if len(items) > MAX_ANSWERS:
        raise TraceError(f"There are {len(items):,} of the {name}s: keep {MAX_ANSWERS}.")
    texts = tuple(dict.fromkeys(as_text(name, item).strip() for item in items))
    return texts[0] if len(texts) == 1 else texts
