"""The measurements by which edits are scored, of a model as it is or with each request edited in and undone in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.editing.free_answers import free_answers
from trace_remote.editing.retries import Outcome, making
from trace_remote.editing.scoring import questions, require_encodable, require_finite, score_requests, wordings
from trace_remote.engine.text.generation import Sample, sample_texts
from trace_remote.experiments.answers import continuation, replies
from trace_remote.experiments.measurement import RECHECKED, Measurement, is_unmoved
from trace_remote.ids import content_id
from trace_remote.progress import Progress, no_progress

if TYPE_CHECKING:
    import xarray as xr

    from trace_remote.data.request import EditRequest
    from trace_remote.editing.attempt import Attempt
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Record

TEXT_TOKENS = 100
TOP_K = 5
CHARACTERS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Evaluation(Measurement):
    name = "evaluation"
    dims = {
        "nll_rewrite": ("target",),
        "nll_paraphrase": ("paraphrase", "target"),
        "nll_neighbour": ("neighbour", "target"),
        "nll_plus": ("neighbour", "target"),
        **dict.fromkeys(("exact_paraphrase", "accuracy_paraphrase"), ("paraphrase",)),
        **dict.fromkeys(("accuracy_neighbour", "agreement_neighbour", "kl_neighbour"), ("neighbour",)),
        **dict.fromkeys(("accuracy_plus", "kl_plus"), ("neighbour",)),
        **dict.fromkeys(("accuracy_portability", "portability_kind"), ("question",)),
        "free_paraphrase": ("paraphrase",),
        "generated": ("generation",),
    }

    generate: bool = True
    plus: bool = True

    def settings(self) -> dict[str, Any]:
        return {"generate": self.generate, "plus": self.plus}

    def labels(self) -> dict[str, list[str]]:
        return {"target": ["new", "old"]}

    def reproduces(self, model: Model, stored: xr.Dataset) -> bool:
        # Only a stored match can be one that ran on past the object, so those are checked first.
        stored = stored.sortby("exact_rewrite", ascending=False).isel(prompt=slice(4 * RECHECKED))
        found = replies(
            model, [continuation(model, *pair) for pair in zip(stored.text.values, stored.object.values, strict=True)]
        )
        is_exact = [reply.is_answer for reply in found] == list(stored.exact_rewrite.values == 1)
        return is_exact and is_unmoved(
            model, [np.mean(reply.log_p) for reply in found], -stored.nll_rewrite.sel(target="new").values
        )

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        require_encodable(model, facts.values())
        return self._scored(model, list(facts.values()), Outcome())

    def _scored(self, model: Model, requests: Sequence[EditRequest], outcome: Outcome) -> Iterator[dict[str, Record]]:
        size = max(sum(len(prompt) for prompt, _ in questions(request)) for request in requests)
        step = max(1, min(model.facts_at_once // (8 if self.generate else 1), CHARACTERS_AT_ONCE // size))
        for start in range(0, len(requests), step):
            group = requests[start : start + step]
            with model.changed(outcome.changes):
                records = score_requests(model, group, plus=self.plus, compare=True)
                texts = generations(model, group) if self.generate else [[]] * len(group)
                asked = [(prompt, request.object) for request in group for prompt in wordings(request)]
                said = dict(zip(asked, free_answers(model, asked), strict=True)) if self.generate else {}
            if not outcome.changes:
                require_finite(model, group, records)
            for request, record, written in zip(group, records, texts, strict=True):
                record["old"] = request.old
                record["generated"] = _texts(written)
                own, *reworded = (said.get((prompt, request.object), "") for prompt in wordings(request))
                record["free_rewrite"], record["free_paraphrase"] = own, _texts(reworded)
                record["portability_kind"] = _texts([kind for _, _, kind in request.portability])
                record["case"] = request.multi_hop.id if request.multi_hop else ""
                record["failed"] = outcome.failed.get(request, "")
                record["refused"] = np.float32(request in outcome.refused)
                record["damage"] = np.float32(outcome.damage if outcome.changes else "nan")
            yield {request.id: record for request, record in zip(group, records, strict=True)}


@dataclass(frozen=True, kw_only=True)
class EditorEvaluation(Evaluation):
    label: str
    attempt: Attempt
    batches: Sequence[Sequence[EditRequest]]
    """The requests that are edited in together."""
    size: int
    """Of a batch. With 1, only the requests of a multi-hop case are together, and their ids say so."""
    progress: Progress

    def reproduces(self, model: Model, stored: xr.Dataset) -> bool:
        return True  # it would take making the edits again

    def model_label(self, model: Model) -> str:
        batches = f" batch={self.size} #{self._batches_id[:6]}" if self.size > 1 else ""
        return f"{model.name} + {self.label}{batches}"

    @property
    def _batches_id(self) -> str:
        """A request's scores depend on which others were in its batch."""
        return content_id([[request.id for request in batch] for batch in self.batches])

    def settings(self) -> dict[str, Any]:
        batches = {"batches": self._batches_id} if self.size > 1 else {}
        return {**super().settings(), **self.attempt.settings(), **batches}

    def records(
        self, model: Model, facts: dict[str, Any], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        for batch in self.batches:
            if wanted := [request for request in batch if request.id in facts]:
                with making(self.attempt, batch, True, self.progress if batch[1:] else no_progress) as outcome:
                    yield from self._scored(model, wanted, outcome)


def _texts(texts: list[str]) -> np.ndarray:
    """A file can't hold an empty dimension."""
    return np.array(texts or [""], dtype=object)


def generations(model: Model, requests: Sequence[EditRequest]) -> list[list[str]]:
    """For each request, a text after each of its generation prompts, or else after its prompt."""
    prompts = [request.generation_prompts or [request.prompt] for request in requests]
    samples: list[Sample] = []
    for request, openings in zip(requests, prompts, strict=True):
        for index, prompt in enumerate(openings):
            start = model.tokens.encode(prompt, len(prompt)).prompt
            # Special tokens and a chat template don't count towards the length.
            length = min(TEXT_TOKENS + len(start) - len(model.tokens.plain(prompt)), model.tokens.limit)
            samples.append({"start": start, "length": length, "seed": [index, *bytes.fromhex(request.id)]})
    written = zip(samples, model.compute(sample_texts, samples, TOP_K), strict=True)
    texts = (model.tokens.continuation(sample["start"], ids) for sample, ids in written)
    return [[prompt + next(texts) for prompt in openings] for openings in prompts]
