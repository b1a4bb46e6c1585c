"""Choose a method's layer and strength by trying them on the bundled requests, once for each model."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from trace_remote.data.bundled import BUILTIN
from trace_remote.data.readers.reading import read_edits
from trace_remote.editing.attempt import Attempt
from trace_remote.editing.checks import MOST_DAMAGE, damage
from trace_remote.editing.journal import Journal, journal
from trace_remote.editing.scoring import score_requests
from trace_remote.editing.texts import model_cache, remembered
from trace_remote.ids import content_id
from trace_remote.progress import Progress

log = logging.getLogger(__name__)

TIE = 0.005
LEAK_NATS = 25
"""On CounterFact, NS falls by about a 25th for each nat by which the bundled neighbours move."""
LEAST_SPECIFICITY = 0.95
"""What a setting leaks beyond this counts four times, since its user sees a failed edit but not a spoilt neighbour."""


def tuned(candidates: Sequence[Attempt], strengths: Sequence[float], progress: Progress) -> Attempt:
    """The best of the candidates, which differ in their layers, at the best of the strengths there."""
    first, by_layer = candidates[0], {attempt.method.layer: attempt for attempt in candidates}
    if len(candidates) == 1 and len(strengths) <= 1:
        return first
    method, options = first.method, first.method.settings()
    statistics = first.statistics.name if method.needs_statistics else ""
    question = [method.module, options.pop("key", "fitted"), statistics, list(by_layer), strengths]
    name = (
        f"sweep-{type(method).__name__.lower()}-{content_id([*question, options, TIE, LEAK_NATS, LEAST_SPECIFICITY])}"
    )

    def sweep() -> dict[str, Any]:
        with journal(model_cache(first.model), name) as steps:
            return _sweep(candidates, strengths, steps, progress)

    chosen = remembered(first.model, name, sweep)
    return by_layer[chosen["layer"]].at(chosen["strength"]) if strengths else by_layer[chosen["layer"]]


def _sweep(
    candidates: Sequence[Attempt], strengths: Sequence[float], steps: Journal, progress: Progress
) -> dict[str, Any]:
    model = candidates[0].model
    log.info("Choosing the layer and strength for %s; the choice is remembered.", model.name)
    if candidates[0].method.needs_statistics:
        candidates[0].statistics.prepare(site for attempt in candidates for site in attempt.sites)
    requests = [
        request for request in read_edits(BUILTIN) if len(model.tokens.plain(request.text)) < model.tokens.limit
    ]
    before = dict(zip(requests, score_requests(model, requests), strict=True))

    def quality(attempt: Attempt) -> float:
        scores = []
        for index, (changes, group) in enumerate(attempt.method.drafts(attempt.afresh(), requests)):
            with model.changed(attempt.plain(changes)):
                # Damage is seldom particular to one request, so a few tell.
                is_sound = index % 4 or damage(model) <= MOST_DAMAGE
                after = score_requests(model, group)
            scores += [
                _merits(before[request], record) * bool(is_sound) for request, record in zip(group, after, strict=True)
            ]
        merits = np.nan_to_num(scores).mean(0)
        merits[2] *= min(1, merits[2] / LEAST_SPECIFICITY) ** 3
        return float(len(merits) / (1 / merits.clip(min=1e-9)).sum())

    tried, total = itertools.count(1), len(candidates) + len(strengths[1:])
    progress("sweep", 0, total)

    def trial(attempt: Attempt) -> float:
        _, found = steps.step([attempt.method.layer, attempt.strength], lambda: ({}, quality(attempt)))
        strength = f", strength {attempt.strength:g}" if attempt.strength else ""
        log.info("  layer %d%s: quality %.1f", attempt.method.layer, strength, 100 * found)
        progress("sweep", next(tried), total)
        return found

    qualities = [trial(attempt) for attempt in candidates]
    # Of layers that so few requests can't tell apart, the last is the quickest to edit.
    index = _tied_for_best(qualities)[-1]
    by_strength = [qualities[index], *(trial(candidates[index].at(other)) for other in strengths[1:])]
    strength = strengths[_tied_for_best(by_strength)[0]] if strengths else None
    return {"layer": candidates[index].method.layer, "strength": strength}


def _tied_for_best(qualities: Sequence[float]) -> list[int]:
    return [index for index, quality in enumerate(qualities) if quality >= max(qualities) - TIE]


def _merits(before: dict[str, Any], after: dict[str, Any]) -> np.ndarray:
    """Efficacy, generalisation and specificity, from 0 to 1. They are smooth, since few requests are tried."""

    def lead(record: dict[str, Any], prompts: str) -> np.ndarray:
        """Of the new object over the old, in nats."""
        return np.diff(record[f"nll_{prompts}"])[..., 0]

    def preferred(prompts: str) -> float:
        return float(np.mean(1 + np.tanh(lead(after, prompts) / 4)) / 2)

    leak = abs(lead(after, "neighbour") - lead(before, "neighbour"))
    return np.array([preferred("rewrite"), preferred("paraphrase"), np.exp(-leak / LEAK_NATS).mean()])
