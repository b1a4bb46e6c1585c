"""Whether a model says an answer: greedy decoding must give its tokens, and then end the word or the number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import regex

from trace_remote.data.fact import find_whole, join
from trace_remote.engine.text.scoring import Continuation, score_texts
from trace_remote.errors import TraceError

if TYPE_CHECKING:
    from trace_remote.models.model import Model

MOST_LOOKS = 4
"""A character can take four tokens."""
_NUMERAL = r"[\d〇一二三四五六七八九十百千万億亿]"
_JOINED = regex.compile(
    rf"""\d[.,:/]\|\d | \d\|[.,:/]\d | {_NUMERAL}\|{_NUMERAL}  # 3.14, 10:30
    | \w\|(?:[-&][\p{{Lu}}\d] | ['’]\p{{Lu}})  # Guinea-Bissau, AT&T, O'Neill; but not Paris-based or Rome's
    | \b\p{{Lu}}\|(?:[+\#] | \.\p{{L}})  # C++, U.S.""",
    regex.VERBOSE,
)
"""Where an answer, a bar and what follows are one name or number, although a mark stands between them."""


@dataclass(frozen=True)
class Reply:
    """What a model makes of one answer to one prompt."""

    log_p: list[float]
    """Of each of the answer's tokens."""
    text: str
    """What greedy decoding says: up to its first wrong token, or on into a longer word."""
    has_tokens: bool
    """Whether it gives all the answer's tokens."""
    is_answer: bool
    """Whether the word also ends there: "11" does not answer "1"."""


def continuation(model: Model, prompt: str, answer: str) -> Continuation:
    encoding = model.tokens.encode(join(prompt, answer), len(prompt))
    return encoding.prompt, encoding.object


def _runs_on(answer: str, rest: str) -> bool:
    is_joined = bool(_JOINED.search(f"{answer[-2:]}|{rest[:2]}"))
    return is_joined or 0 not in find_whole(answer[-1:], answer[-1:] + rest)


def _is_open(answer: str, rest: str) -> bool:
    """Whether it takes another token to tell."""
    could_run_on = any(_runs_on(answer, rest + following) for following in "A1")
    return not rest.strip("\ufffd") or (len(rest) == 1 and could_run_on and not _runs_on(answer, rest))


def replies(model: Model, asked: Sequence[Continuation], look_past: Sequence[bool] | None = None) -> list[Reply]:
    """For each pair of a prompt's tokens and an answer's. Where `look_past` is False, the word's end is not checked."""
    if not asked:
        return []
    tokens, looks = model.tokens, look_past or [True] * len(asked)
    # The token that is added to an answer is never scored: it only asks for the likeliest one in its place.
    scores = model.compute(
        score_texts, [(given, own + [0] * look) for (given, own), look in zip(asked, looks, strict=True)]
    )
    after = {
        index: likeliest[len(own) :]
        for index, ((_, own), (_, likeliest)) in enumerate(zip(asked, scores, strict=True))
        if likeliest[: len(own)] == own
    }

    def texts(index: int) -> tuple[str, str]:
        own = asked[index][1]
        answer = tokens.spelt(own)
        return answer, tokens.spelt(own + after[index])[len(answer) :]

    for _ in range(MOST_LOOKS - 1):
        open_ended = {index: [*asked[index][0], *asked[index][1], *more] for index, more in after.items() if more}
        open_ended = {i: ids for i, ids in open_ended.items() if len(ids) <= tokens.limit and _is_open(*texts(i))}
        if not open_ended:
            break
        found = model.compute(score_texts, [(ids, [0]) for ids in open_ended.values()])
        for index, (_, likeliest) in zip(open_ended, found, strict=True):
            after[index] += likeliest

    def reply(index: int) -> Reply:
        own, (log_p, likeliest) = asked[index][1], scores[index]
        if index not in after:
            return Reply(log_p[: len(own)], tokens.greedy_text(own, likeliest[: len(own)]), False, False)
        answer, rest = texts(index)
        runs_on = _runs_on(answer, rest)
        return Reply(log_p[: len(own)], answer + rest * runs_on, True, not runs_on)

    return [reply(index) for index in range(len(asked))]


def log_probabilities(model: Model, asked: Sequence[tuple[str, str]]) -> np.ndarray:
    """Of each answer after its prompt; NaN where the two can't be tokenised."""
    texts = {}
    for index, (prompt, answer) in enumerate(asked):
        try:
            texts[index] = continuation(model, prompt, answer)
        except TraceError:
            continue
    found = np.full(len(asked), np.nan)
    found[list(texts)] = [sum(reply.log_p) for reply in replies(model, list(texts.values()), [False] * len(texts))]
    return found
