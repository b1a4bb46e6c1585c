"""The engine's cases for a pair, one for each continuation, and the four scores from their answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from trace_remote.engine.patching.branches import Answer
    from trace_remote.experiments.pairs.encoding import PairEncoding, Text

SCORES = ["logit_difference", "probability", "log_probability", "kl_divergence"]


def case_of(encoding: PairEncoding, row: int) -> dict[str, Any]:
    """That continuation's case, without its branches."""
    ids, start, end = encoding.prompt + list(encoding.continuations[row]), encoding.subject_start, encoding.subject_end
    candidates = _candidates(encoding, row)
    return {
        "ids": ids,
        "corruption": {"start": start, "end": end, "std": 0.0, "seed": 0, "subjects": [encoding.corrupted[start:end]]},
        "samples": 1,
        "reads": list(range(encoding.last, len(ids))),
        "targets": [tokens[0] for tokens in candidates],
        "candidates": candidates,
        "top_k": 0,
    }


def _candidates(encoding: PairEncoding, row: int) -> list[list[int]]:
    """For each read, the tokens that the answers and foils of this continuation have there."""
    texts = [text for text in (*encoding.answers, *encoding.foils) if encoding.continuation_of(text) == row]
    return [sorted({text[at] for text in texts if at < len(text)}) for at in range(max(map(len, texts)))]


def scores_of(encoding: PairEncoding, answers: Sequence[Answer]) -> np.ndarray:
    """(score, branch), from the answer to each continuation's case."""
    candidates = [_candidates(encoding, row) for row in range(len(answers))]

    def log_p(texts: list[Text]) -> np.ndarray:
        each = []
        for text in texts:
            row = encoding.continuation_of(text)
            columns = [candidates[row][at].index(token) for at, token in enumerate(text)]
            each.append(answers[row]["candidates"].double().numpy()[:, range(len(text)), columns].sum(1))
        return np.logaddexp.reduce(each)

    right = log_p(encoding.answers)
    return np.array([right - log_p(encoding.foils), np.exp(right), right, answers[0]["divergence"].numpy()], "f4")
