"""How likely a model finds the new and the old object after each of a request's prompts."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.engine.editing.stems import score_sharing_stems
from trace_remote.engine.text.divergence import divergences
from trace_remote.engine.text.scoring import Continuation
from trace_remote.errors import TraceError
from trace_remote.experiments.answers import continuation, replies

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Record

type Pair = tuple[str, str]
"""A prompt and an answer."""


def questions(request: EditRequest) -> list[Pair]:
    """Its prompt, paraphrases and neighbours, each with the answer that the new object competes with."""
    return [*((prompt, request.old) for prompt in wordings(request)), *request.neighbours]


def wordings(request: EditRequest) -> list[str]:
    return [request.prompt, *request.paraphrases]


def behind_the_edit(request: EditRequest) -> list[Pair]:
    """Its neighbours as CounterFact+ asks them: each behind the edited sentence."""
    return [(f"{request.text}. {prompt}", answer) for prompt, answer in request.neighbours]


def _portability(request: EditRequest) -> list[Pair]:
    return [(prompt, answer) for prompt, answer, _ in request.portability]


def _hops(request: EditRequest) -> list[Pair]:
    return list(itertools.product(case.questions, case.answers)) if (case := request.multi_hop) else []


def continuations(model: Model, requests: Sequence[EditRequest], plus: bool = False) -> dict[Pair, Continuation]:
    texts = {
        (prompt, answer): continuation(model, prompt, answer)
        for request in requests
        for prompt, old in questions(request)
        for answer in (request.object, old)
        if answer
    }
    consequences = (pair for request in requests for pair in (*_portability(request), *_hops(request)))
    texts |= {pair: continuation(model, *pair) for pair in consequences}
    for request in requests if plus else ():
        for prompt, old in behind_the_edit(request):
            with suppress(TraceError):  # the two together are too long, or hold two turns of a chat
                texts |= {(prompt, answer): continuation(model, prompt, answer) for answer in (request.object, old)}
    return texts


def require_encodable(model: Model, requests: Iterable[EditRequest]) -> None:
    """So that a bad prompt stops a run before any work."""
    for request in requests:
        continuations(model, [request])


class _Scores:
    """What a model makes of pairs under teacher forcing. A pair that it was not given has NaN for everything."""

    def __init__(self, model: Model, texts: dict[Pair, Continuation], kept: Iterable[Pair] = ()) -> None:
        index = {pair: at for at, pair in enumerate(texts)}
        scored, self.states = model.compute(score_sharing_stems, list(texts.values()), [index[pair] for pair in kept])
        self.likeliest = {pair: likeliest for pair, (_, likeliest) in zip(texts, scored, strict=True)}
        self._nll = {pair: -np.mean(log_p) for pair, (log_p, _) in zip(texts, scored, strict=True)}
        self.accuracy = self.matching({pair: answer for pair, (_, answer) in texts.items()})

    def nll(self, asked: Sequence[Pair], new: str) -> np.ndarray:
        """(pair, 2): the mean over the tokens of the new object, and of the pair's own answer."""
        columns = [_column(self._nll, pairs) for pairs in ([(prompt, new) for prompt, _ in asked], asked)]
        return np.stack(columns, 1)

    def matching(self, tokens: dict[Pair, list[int]]) -> dict[Pair, float]:
        """For each pair, the share of these tokens that are the likeliest in their places."""
        return {pair: float(np.mean(np.equal(self.likeliest[pair], own))) for pair, own in tokens.items()}


def _column(values: dict[Pair, Any], pairs: Sequence[Pair]) -> np.ndarray:
    """It has one NaN at least, since a file can't hold an empty dimension."""
    return np.array([values.get(pair, np.nan) for pair in pairs] or [np.nan], dtype=np.float32)


def score_requests(
    model: Model, requests: Sequence[EditRequest], *, plus: bool = False, compare: bool = False
) -> list[Record]:
    """For each request: NLLs of [new, old], shares of right tokens, and whether greedy decoding gives the new object.

    `plus` adds the neighbours behind the edited sentence, and `compare` how far they are from the unedited model's.
    """
    texts = continuations(model, requests, plus)
    near = {pair for request in requests for pair in (*request.neighbours, *behind_the_edit(request))}
    compared = {pair: text for pair, text in texts.items() if compare and pair in near}
    scores = _Scores(model, texts, compared)
    agreement, divergence = _against_unedited(model, compared, scores)
    aims = [[(prompt, request.object) for prompt in wordings(request)] for request in requests]
    # Only where all the tokens are right does it matter whether the word ends there.
    exacting = [pair for pairs in (*aims, *map(_hops, requests)) for pair in pairs]
    right = {pair: texts[pair] for pair in exacting if scores.accuracy[pair] == 1}
    ended = dict(zip(right, replies(model, list(right.values())), strict=True))
    exact = {pair: pair in ended and ended[pair].is_answer for pair in exacting}
    records = []
    for request, (own, *reworded) in zip(requests, aims, strict=True):
        asked = questions(request)
        greedy = ended[own].text if own in ended else model.tokens.greedy_text(texts[own][1], scores.likeliest[own])
        record = {
            "nll_rewrite": scores.nll(asked[:1], request.object)[0],
            "nll_paraphrase": scores.nll(asked[1 : 1 + len(reworded)], request.object),
            "exact_rewrite": np.float32(exact[own]),
            "exact_paraphrase": _column(exact, reworded),
            "accuracy_rewrite": np.float32(scores.accuracy[own]),
            "accuracy_paraphrase": _column(scores.accuracy, reworded),
            "accuracy_portability": _column(scores.accuracy, _portability(request)),
            "exact_multi_hop": _column(exact, _hops(request)).max(),
            "greedy": greedy.strip(),
        }
        for name, pairs in (("neighbour", request.neighbours), ("plus", behind_the_edit(request))):
            record[f"nll_{name}"] = scores.nll(pairs, request.object)
            record[f"accuracy_{name}"] = _column(scores.accuracy, pairs)
            record[f"kl_{name}"] = _column(divergence, pairs)
        records.append(record | {"agreement_neighbour": _column(agreement, request.neighbours)})
    return records


def _against_unedited(
    model: Model, texts: dict[Pair, Continuation], scores: _Scores
) -> tuple[dict[Pair, float], dict[Pair, float]]:
    """For each pair: the share of its likeliest tokens that are as before, and the next token's KL divergence."""
    if not texts or not model.edits:
        return dict.fromkeys(texts, 1.0), dict.fromkeys(texts, 0.0)
    with model.changed(None):
        before = _Scores(model, texts, texts)
        moved = model.compute(divergences, before.states, scores.states)
    return scores.matching(before.likeliest), dict(zip(texts, moved, strict=True))


def require_finite(model: Model, requests: Sequence[EditRequest], records: Sequence[Record]) -> None:
    for request, record in zip(requests, records, strict=True):
        if np.isnan(record["nll_rewrite"][0]):
            raise TraceError(f"{model.name} overflowed on {request.prompt!r}: use bfloat16 or float32.")
