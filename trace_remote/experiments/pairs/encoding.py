"""A pair as tokens, and the role of each token."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

from trace_remote.data.fact import listed
from trace_remote.errors import TraceError
from trace_remote.models.tokens import Encoding

if TYPE_CHECKING:
    from trace_remote.data.pair import Pair
    from trace_remote.models.model import Model

type Text = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class PairEncoding(Encoding):
    """Its `prompt` is the clean one, and its subject reaches from the first token that differs to the last.

    Where a later token has the label "subject", the subject reaches that token.
    """

    corrupted: list[int]
    answers: list[Text]
    foils: list[Text]
    labels: dict[str, int]
    """The position of each of the pair's labels."""

    @cached_property
    def changed(self) -> list[int]:
        return [at for at, token in enumerate(self.prompt) if token != self.corrupted[at]]

    @property
    def chooses_later(self) -> bool:
        """Whether all answers and foils begin with one token, so that the model chooses only after the prompt."""
        return len({text[0] for text in (*self.answers, *self.foils)}) == 1

    @cached_property
    def continuations(self) -> list[Text]:
        """The fewest texts after the prompt that let every answer and foil be scored."""
        return _maximal(text[:-1] for text in (*self.answers, *self.foils))

    def continuation_of(self, text: Text) -> int:
        return next(row for row, after in enumerate(self.continuations) if after[: len(text) - 1] == text[:-1])

    @property
    def roles(self) -> list[str]:
        """A token has its label, or is "last" or "changed". Any other is named after the nearest of these before it."""
        own = dict.fromkeys(self.changed, "changed") | {self.last: "last"}
        own |= {position: name for name, position in self.labels.items()}
        roles, between = [], "start"
        for position in range(len(self.prompt)):
            roles.append(own.get(position, between))
            between = f"after {own[position]}" if position in own else between
        return roles

    def positions(self, chosen: Any, pair: Pair) -> list[int]:
        """The tokens that some of "all", "changed", "last", the labels and indices stand for."""
        named = {"all": list(range(len(self.prompt))), "changed": self.changed, "last": [self.last]}
        named |= {name: [position] for name, position in self.labels.items()}
        found: set[int] = set()
        for place in listed(chosen):
            if isinstance(place, str) and place not in named:
                raise TraceError(
                    f"{pair.clean!r:.200} has no position {place!r}: label one so, or choose from {', '.join(named)}."
                )
            found.update(named[place] if isinstance(place, str) else [_index(place, self.prompt, pair)])
        return sorted(found)


def encode_pair(model: Model, pair: Pair) -> PairEncoding:
    tokens = model.tokens

    def encoded(prompt: str, answer: str) -> Encoding:
        found = tokens.encode(pair.completed(prompt, answer), len(prompt))
        if found.prompt != tokens.encode(prompt, len(prompt)).prompt and not tokens.chat:
            raise TraceError(
                f"{model.name} reads {answer!r:.60} and the end of {prompt!r:.200} as one token: cut it earlier."
            )
        return found

    clean, corrupted = (encoded(prompt, pair.answers[0]).prompt for prompt in (pair.clean, pair.corrupted))
    if len(clean) != len(corrupted):
        shown = [f"{len(ids)} tokens, {tokens.texts(ids)}" for ids in (clean, corrupted)]
        raise TraceError(
            f"The prompts of the pair {pair.clean!r:.200} differ in length for {model.name}: the clean one has "
            f"{shown[0]}, and the corrupted one {shown[1]}. Reword one so that they have as many."
        )
    changed = [at for at, token in enumerate(clean) if token != corrupted[at]]
    answers, foils = (
        _minimal(tuple(encoded(pair.clean, text).object) for text in texts) for texts in (pair.answers, pair.foils)
    )
    if not changed:
        raise TraceError(
            f"{model.name} reads the prompts of the pair {pair.clean!r:.200} as the same tokens: change one."
        )
    for answer, foil in product(answers, foils):
        if answer[: len(foil)] == foil[: len(answer)]:
            raise TraceError(
                f"For {pair.clean!r:.200}, {model.name} reads the answer as {tokens.texts(answer)} and the foil as "
                f"{tokens.texts(foil)}. One begins with the other, so it can never be the likelier: add the next word "
                "or a full stop to both, or choose other words."
            )
    # Some tokenizers split the space from a number. The model chooses only after it, so it belongs to the prompts.
    first, *others = {text[0] for text in (*answers, *foils)}
    if not others and tokens.texts([first])[0].isspace():
        clean, corrupted = [*clean, first], [*corrupted, first]
        answers, foils = ([text[1:] for text in texts] for texts in (answers, foils))

    def position(place: str | int) -> int:
        if isinstance(place, int):
            return _index(place, clean, pair)
        end = pair.end_of(place)
        return tokens.encode(pair.clean, len(pair.clean), (end - 1, end)).subject_last

    labels = {name: position(place) for name, place in pair.labels.items()}
    if len(set(labels.values())) < len(labels):
        raise TraceError(f"Two labels of {pair.clean!r:.200} fall on one token ({labels}): keep one of them.")
    span = changed[0], max(changed[-1], labels.get("subject", 0)) + 1
    return PairEncoding(
        clean, list(answers[0]), *span, corrupted=corrupted, answers=answers, foils=foils, labels=labels
    )


def _index(index: int, ids: list[int], pair: Pair) -> int:
    if not -len(ids) <= index < len(ids):
        raise TraceError(f"{pair.clean!r:.200} has {len(ids)} tokens, so it has none with the index {index}.")
    return index % len(ids)


def _minimal(texts: Iterable[Text]) -> list[Text]:
    """Without those that begin with another, whose probability holds theirs already."""
    distinct = list(dict.fromkeys(texts))
    return [text for text in distinct if not any(text[:end] in distinct for end in range(1, len(text)))]


def _maximal(texts: Iterable[Text]) -> list[Text]:
    distinct = set(texts)
    return sorted(distinct - {text[:end] for text in distinct for end in range(len(text))})
