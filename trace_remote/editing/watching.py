"""What is measured again and again while edits pile up. It is kept in the edit's history, so a later run can go on."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.analysis.edited_text import fluency
from trace_remote.data.bundled import PARAGRAPHS
from trace_remote.data.request import EditRequest
from trace_remote.editing.edit import applied_history
from trace_remote.editing.evaluation import generations
from trace_remote.editing.scoring import require_encodable, score_requests
from trace_remote.editing.texts import remembered
from trace_remote.engine.text.scoring import score_texts
from trace_remote.ids import content_id

if TYPE_CHECKING:
    from trace_remote.models.model import Model

NEIGHBOURS = 5
TEXTS = 10
PARAGRAPHS_READ = slice(None, None, 25)


@dataclass(frozen=True)
class Watch:
    record: list[dict[str, Any]]
    """The watched requests, as plain data."""
    earlier: int
    """How many requests the applied edits hold."""
    are_edited: bool
    """Whether the watched requests are among those."""

    @classmethod
    def of(cls, model: Model, requests: Sequence[EditRequest]) -> Watch:
        """It watches what an applied edit has watched, and failing that these requests."""
        history = applied_history(model)
        inherited = next((step["watched"] for step in history if "watched" in step), None)
        record = inherited or [
            {"prompt": one.prompt, "subject": one.subject, "object": one.object, "old": one.old}
            | {"neighbours": [list(pair) for pair in one.neighbours[:NEIGHBOURS]]}
            for one in requests
        ]
        watch = cls(record, sum(len(step["requests"]) for step in history), bool(inherited))
        require_encodable(model, watch.requests)
        return watch

    @property
    def requests(self) -> list[EditRequest]:
        return [EditRequest(**fields) for fields in self.record]

    def measure(self, model: Model, done: Sequence[EditRequest]) -> dict[str, Any]:
        """A point of the curves: for each measure, its value for each request, paragraph or text that has one."""
        requests, edited = self.requests, {request.text for request in done}
        scored = list(zip(requests, score_requests(model, requests), strict=True))
        held = [(request, record) for request, record in scored if self.are_edited or request.text in edited]
        leads = [np.diff(record["nll_neighbour"])[:, 0] for request, record in scored if request.neighbours]
        return {
            "edits": self.earlier + len(done),
            "retention": [int(np.less(*record["nll_rewrite"])) for request, record in held if request.old],
            "retention_exact": [int(record["exact_rewrite"]) for _, record in held],
            "NS": [float(np.mean(lead < 0)) for lead in leads],
            "perplexity": _rises_in_nll(model),
            "GE": [fluency(text) for (text,) in generations(model, requests[:TEXTS])],
        }


def _rises_in_nll(model: Model) -> list[float]:
    """For some of the bundled paragraphs: the mean NLL of a token, less that of the unedited model."""
    tokens, lines = model.tokens, PARAGRAPHS.read_text(encoding="utf-8").splitlines()[PARAGRAPHS_READ]
    texts = [(tokens.leading + tokens.plain(json.loads(line)["text"]))[: tokens.limit] for line in lines]

    def nll() -> list[float]:
        scores = model.compute(score_texts, [(ids[:1], ids[1:]) for ids in texts])
        return [-float(np.mean(log_p)) for log_p, _ in scores]

    unedited = remembered(model, f"paragraphs-{content_id(texts)}", nll)
    rises = np.subtract(nll() if model.edits else unedited, unedited)
    return np.nan_to_num(rises, nan=np.inf).clip(max=80).tolist()
