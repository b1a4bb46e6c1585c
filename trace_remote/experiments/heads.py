"""Restoration and knockout of one attention head at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise, as_noise
from trace_remote.experiments.experiment import (
    CLEAN,
    CORRUPTED,
    PLACES,
    Experiment,
    positions_of,
    require_attention,
    scoring_case,
)
from trace_remote.validation import plain_numbers, require_choice, require_count
from trace_remote.windows import window_at

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


@dataclass(frozen=True, kw_only=True)
class _ByHead(Experiment):
    positions: str = "subject_last"
    window: int = 1

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_choice("positions", self.positions, PLACES)
        require_count("The window", self.window, 1000)

    def settings(self) -> dict[str, Any]:
        return {"head_positions": self.positions, "head_window": self.window}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        require_attention(model, heads=True)
        return {}

    def _branches(self, model: Model, encoding: Encoding, base: str, source: str) -> list[Branch]:
        positions = positions_of(self.positions, encoding)
        return [
            (
                base,
                tuple(
                    (("heads", (head,)), at, *window_at(layer, self.window, model.layers), source) for at in positions
                ),
            )
            for layer in range(model.layers)
            for head in range(model.layout["heads"])
        ]


@dataclass(frozen=True, kw_only=True)
class HeadRestoration(_ByHead):
    name = "head_restoration"
    dims = {"p_head_restored": ("layer", "head")}

    noise: Noise = DEFAULT_NOISE

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "noise", as_noise(self.noise))

    def settings(self) -> dict[str, Any]:
        return super().settings() | self.noise.settings()

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        return super().prepare(model, weights) | {"noise_std": self.noise.level(model, weights)}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        branches = [CLEAN, CORRUPTED, *self._branches(model, encoding, "corrupted", "clean")]
        return self.noise.case(fact, encoding, prepared["noise_std"], branches)

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        p = answer["p"].numpy()
        return {"p_clean": p[0], "p_corrupted": p[1], "p_head_restored": p[2:].reshape(model.layers, -1)}


@dataclass(frozen=True, kw_only=True)
class HeadKnockout(_ByHead):
    name = "head_knockout"
    dims = {"p_head_zeroed": ("layer", "head")}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        return scoring_case(encoding, [CLEAN, *self._branches(model, encoding, "clean", "zero")])

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        p = answer["p"].numpy()
        return {"p_clean": p[0], "p_head_zeroed": p[1:].reshape(model.layers, -1)}
