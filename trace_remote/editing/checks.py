"""What an edit must pass: the bare prompt gives the new object, and ordinary text reads as before."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trace_remote.data.bundled import neutral_text
from trace_remote.editing.texts import remembered
from trace_remote.engine.text.scoring import score_texts
from trace_remote.experiments.answers import continuation, replies
from trace_remote.ids import content_id

if TYPE_CHECKING:
    from trace_remote.data.request import EditRequest
    from trace_remote.models.model import Model

MOST_DAMAGE = 1.25


def damage(model: Model) -> float:
    """The model's perplexity on neutral text, over that of the unedited model."""
    texts = [(model.tokens.leading + model.tokens.plain(text))[: model.tokens.limit] for text in neutral_text()]

    def mean_nll() -> float:
        scores = model.compute(score_texts, [(ids[:1], ids[1:]) for ids in texts])
        return -float(np.mean([value for log_p, _ in scores for value in log_p]))

    rise = mean_nll() - remembered(model, f"neutral-{content_id(texts)}", mean_nll)
    return float(np.exp(np.nan_to_num(rise, nan=np.inf).clip(max=80)))


def misses(model: Model, requests: Sequence[EditRequest]) -> dict[EditRequest, str]:
    """The requests whose new object greedy decoding does not give, each with what it gives."""
    texts = [continuation(model, request.prompt, request.object) for request in requests]
    found = zip(requests, replies(model, texts), strict=True)
    return {request: f"the model says {reply.text.strip()!r}" for request, reply in found if not reply.is_answer}
