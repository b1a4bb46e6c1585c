"""Estimate every head's or neuron's effect from gradients. Estimates are stored apart from measurements."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trace_remote.data.fact import listed
from trace_remote.errors import TraceError
from trace_remote.experiments.inner_sites import neuron_count, require_attention
from trace_remote.experiments.measurement import require_numbers
from trace_remote.experiments.pairs.experiment import PairMeasurement
from trace_remote.experiments.pairs.sweeps import places_of
from trace_remote.experiments.patches import DIRECTIONS
from trace_remote.validation import require_choice

if TYPE_CHECKING:
    from trace_remote.data.pair import Pair
    from trace_remote.engine.attribution import Contrast
    from trace_remote.models.model import Model
    from trace_remote.store.schema import Dims, Record

MOST_POINTS = 100


@dataclass(kw_only=True)
class Estimates(PairMeasurement):
    sites: str
    points: Any
    direction: str
    positions: Any

    def __post_init__(self) -> None:
        require_choice("The sites to screen", self.sites, ("heads", "neurons"))
        require_choice("The direction", self.direction, list(DIRECTIONS))
        points = listed(self.points)
        if not 0 < len(points) <= MOST_POINTS or not all(
            isinstance(own, Real) and 0 <= float(own) <= 1 for own in points
        ):
            raise TraceError(
                f"points is {self.points!r:.60}: give a number from 0 to 1, or up to {MOST_POINTS} of them."
            )
        self.points = sorted(set(map(float, points)))
        self.positions, vars(self)["name"] = places_of(self.positions), f"pair_{self.sites[:-1]}_estimates"

    def settings(self) -> dict[str, Any]:
        return {"direction": self.direction, "tokens": list(self.positions), "points": self.points}

    def schema(self, model: Model, example: Any) -> tuple[Dims, dict[str, list[Any]]]:
        return {**self.dims, "estimated_effect": ("layer", "head" if self.sites == "heads" else "neuron_index")}, {}

    def _contrast(self, model: Model, pair: Pair) -> Contrast:
        encoding = self.encode(model, pair)
        prompts = {"clean": encoding.prompt, "corrupted": encoding.corrupted}
        source, base = DIRECTIONS[self.direction]
        answers, foils = (
            [(encoding.continuation_of(text), list(text)) for text in texts]
            for texts in (encoding.answers, encoding.foils)
        )
        return {
            "base": prompts[base],
            "source": prompts[source],
            "positions": encoding.positions(self.positions, pair),
            "continuations": list(map(list, encoding.continuations)),
            "answers": answers,
            "foils": foils,
        }

    def records(
        self, model: Model, facts: dict[str, Pair], prepared: dict[str, Any], journal: Path | None
    ) -> Iterator[dict[str, Record]]:
        from trace_remote.engine.attribution import estimate_effects

        if not model.has_gradients:
            raise TraceError(
                "The screen needs gradients, and this NDIF server runs your jobs in a sandbox, which has none: use a "
                "trusted key or a local model, or measure the sites exactly with patch_pairs."
            )
        if self.sites == "heads":
            require_attention(model, heads=True)
        for layer in range(model.layers * (self.sites == "neurons")):
            neuron_count(model, layer)
        contrasts = {label: self._contrast(model, pair) for label, pair in facts.items()}
        sign = 1 if self.direction == "denoise" else -1
        for labels in batched(contrasts, model.facts_at_once, strict=False):
            found = model.compute(estimate_effects, [contrasts[label] for label in labels], self.sites, self.points)
            records = {}
            for label, effects in zip(labels, found, strict=True):
                require_numbers(model, effects[:, 0], facts[label].clean)
                records[label] = {"estimated_effect": sign * effects.numpy(), **self.described(model, facts[label])}
            yield records
