"""Restoration: corrupt the subject, put one clean state back, and see how much of the fact returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise, as_noise
from trace_remote.experiments.experiment import CLEAN, CORRUPTED, Experiment, positions_of
from trace_remote.store.schema import MODULES
from trace_remote.validation import plain_numbers, require_choice, require_count
from trace_remote.windows import FIFTH, window_at

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


@dataclass(frozen=True)
class Restoration(Experiment):
    name = "restoration"
    dims = dict.fromkeys(("p_restored", "p_held"), ("module", "position", "layer"))

    positions: str = "all"
    window: int | str = 10
    """A number of layers, or "fifth" for that share of the model's."""
    noise: Noise = DEFAULT_NOISE
    direct: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        plain_numbers(self)
        object.__setattr__(self, "noise", as_noise(self.noise))
        require_choice("positions", self.positions, ("all", "subject_last"))
        if self.window != FIFTH:
            require_count("The window", self.window, 1000)

    def settings(self) -> dict[str, Any]:
        return {"positions": self.positions, "window": self.window, "direct": self.direct, **self.noise.settings()}

    def labels(self) -> dict[str, list[str]]:
        return {"module": list(MODULES)}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        return {"noise_std": self.noise.level(model, weights)}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        directions = [("corrupted", "clean"), ("clean", "corrupted")][: 1 + self.direct]
        branches: list[Branch] = [
            (
                base,
                (
                    (
                        module,
                        position,
                        *window_at(layer, 1 if module == "hidden" else self.window, model.layers),
                        source,
                    ),
                ),
            )
            for base, source in directions
            for module in MODULES
            for position in positions_of(self.positions, encoding)
            for layer in range(model.layers)
        ]
        return self.noise.case(fact, encoding, prepared["noise_std"], [CLEAN, CORRUPTED, *branches])

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        p = answer["p"].numpy()
        positions = positions_of(self.positions, encoding)
        grids = np.full((1 + self.direct, len(MODULES), len(encoding.prompt), model.layers), np.nan, dtype=p.dtype)
        grids[:, :, positions] = p[2:].reshape(len(grids), len(MODULES), len(positions), model.layers)
        return {"p_clean": p[0], "p_corrupted": p[1], **dict(zip(("p_restored", "p_held"), grids, strict=False))}
