"""What an editor is trained on: the user's requests, or made-up edits of the model's own text."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import TYPE_CHECKING

import regex

from trace_remote.editing.texts import own_text
from trace_remote.errors import TraceError
from trace_remote.experiments.answers import continuation

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.engine.text.scoring import Continuation
    from trace_remote.models.model import Model
    from trace_remote.progress import Progress

PROMPT_TOKENS = (4, 12)
KEPT_TOKENS = 3
"""At how many places of an unrelated text the prediction is held still. Each costs a product with the vocabulary."""
HELD_OUT = 0.1
FEWEST_SUBJECTS = 10
TRIES = 100
_WORD = regex.compile(r"\p{L}{2,12}")


@dataclass(frozen=True)
class Example:
    edit: Continuation
    """What the editor sees: a prompt and its new object."""
    reworded: Continuation
    """Another prompt, after which the edited model should give that object."""
    kept: Continuation
    """A text whose predictions the edit should leave alone."""


@dataclass(frozen=True)
class Examples:
    """An endless supply. Without requests, each example gives a random word to a piece of the texts."""

    model: Model
    texts: list[list[int]]
    words: list[str]
    requests: Sequence[EditRequest]

    def draw(self, seed: str, count: int) -> list[Example]:
        random = Random(seed)
        if not self.requests:
            return [self._made_up(random) for _ in range(count)]
        order = random.sample(self.requests, min(count, len(self.requests)))
        return [self._from_request(order[index % len(order)], random) for index in range(count)]

    def _from_request(self, request: EditRequest, random: Random) -> Example:
        wording = random.choice([request.prompt, *request.paraphrases])
        if request.neighbours and random.random() < 0.5:
            prompt, answer = continuation(self.model, *random.choice(request.neighbours))
            kept = (prompt, answer[:1])
        else:
            kept = self._unrelated(random)
        return Example(*(continuation(self.model, own, request.object) for own in (request.prompt, wording)), kept)

    def _made_up(self, random: Random) -> Example:
        for _ in range(TRIES):
            piece, word = self._piece(random), random.choice(self.words)
            shorter = piece[random.randrange(len(piece) // 2 + 1) :]
            with suppress(TraceError):  # the piece is blank, or the tokenizer runs it into the word
                edit, reworded = (continuation(self.model, self._text(ids), word) for ids in (piece, shorter))
                return Example(edit, reworded, self._unrelated(random))
        raise _no_usable_text(self.model)

    def _unrelated(self, random: Random) -> Continuation:
        piece = self.model.tokens.leading + self._piece(random)
        cut = max(1, len(piece) - KEPT_TOKENS)
        return piece[:cut], piece[cut:]

    def _piece(self, random: Random) -> list[int]:
        text = random.choice(self.texts)
        length = min(random.randint(*PROMPT_TOKENS), len(text))
        start = random.randint(0, len(text) - length)
        return text[start : start + length]

    def _text(self, ids: list[int]) -> str:
        return " ".join(self.model.tokens.text(ids).split())


def split_examples(
    model: Model, requests: Sequence[EditRequest], tokens: int, progress: Progress
) -> tuple[Examples, Examples]:
    """For training and for validation. The two share no subject, and no text."""
    subjects = sorted({request.subject for request in requests})
    if requests and len(subjects) < FEWEST_SUBJECTS:
        raise TraceError(
            f"The requests have {len(subjects)} subjects, too few to train an editor and validate it: give hundreds, "
            "or none, to train on the model's own text."
        )
    held_out = set(Random(0).sample(subjects, round(HELD_OUT * len(subjects))))
    texts = [ids[len(model.tokens.leading) :] for ids in own_text(model, tokens, progress)]
    cut = max(1, round(HELD_OUT * len(texts)))

    def examples(own: list[list[int]], is_held_out: bool) -> Examples:
        # Each word counts once, so that most are as unexpected as a new object is.
        words = sorted({word for ids in own for word in _WORD.findall(model.tokens.text(ids))})
        if not words and not requests:
            raise _no_usable_text(model)
        return Examples(model, own, words, [each for each in requests if (each.subject in held_out) == is_held_out])

    return examples(texts[cut:], False), examples(texts[:cut], True)


def _no_usable_text(model: Model) -> TraceError:
    return TraceError(f"{model.name} writes no text from which edits can be made up: give requests to train on.")
