"""How likely a model finds the new and the old object after each of a request's prompts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from trace_remote.engine.text.scoring import Continuation
from trace_remote.errors import TraceError
from trace_remote.experiments.answers import continuation, replies

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Record


def questions(request: EditRequest) -> list[tuple[str, str]]:
    """Its prompt, paraphrases and neighbours, each with the answer that the new object competes with."""
    return [*((prompt, request.old) for prompt in (request.prompt, *request.paraphrases)), *request.neighbours]


def continuations(model: Model, requests: Sequence[EditRequest]) -> dict[tuple[str, str], Continuation]:
    return {
        (prompt, answer): continuation(model, prompt, answer)
        for request in requests
        for prompt, old in questions(request)
        for answer in (request.object, old)
        if answer
    }


def require_encodable(model: Model, requests: Iterable[EditRequest]) -> None:
    """So that a bad prompt stops a run before any work."""
    for request in requests:
        continuations(model, [request])


def score_requests(model: Model, requests: Sequence[EditRequest]) -> list[Record]:
    """For each request: mean per-token NLLs of [new, old], and whether greedy decoding gives the new object."""
    texts = continuations(model, requests)
    exacting = {(prompt, request.object) for request in requests for prompt in (request.prompt, *request.paraphrases)}
    found = replies(model, list(texts.values()), [pair in exacting for pair in texts])
    scores = dict(zip(texts, found, strict=True))
    records = []
    for request in requests:
        asked = questions(request)
        nll = np.array(
            [
                [-np.mean(scores[prompt, answer].log_p) if answer else np.nan for answer in (request.object, old)]
                for prompt, old in asked
            ],
            dtype=np.float32,
        )
        aimed = [(prompt, request.object) for prompt, _ in asked[: 1 + len(request.paraphrases)]]
        exact = np.array([scores[pair].is_answer for pair in aimed], dtype=np.float32)
        records.append(
            {
                "nll_rewrite": nll[0],
                "nll_paraphrase": _at_least_one(nll[1 : len(aimed)]),
                "nll_neighbour": _at_least_one(nll[len(aimed) :]),
                "exact_rewrite": exact[0],
                "exact_paraphrase": _at_least_one(exact[1:]),
                "greedy": scores[aimed[0]].text.strip(),
            }
        )
    return records


def require_finite(model: Model, requests: Sequence[EditRequest], records: Sequence[Record]) -> None:
    for request, record in zip(requests, records, strict=True):
        if np.isnan(record["nll_rewrite"][0]):
            raise TraceError(f"{model.name} overflowed on {request.prompt!r}: use bfloat16 or float32.")


def _at_least_one(values: np.ndarray) -> np.ndarray:
    """A file can't hold an empty dimension."""
    return values if len(values) else np.full((1, *values.shape[1:]), np.nan, dtype=values.dtype)
