"""Knockout: zero a module's updates over a few layers, and see which tokens the subject's state still promotes."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.experiments.experiment import CLEAN, Experiment, positions_of, scoring_case, top_tokens
from trace_remote.store.schema import UPDATES
from trace_remote.validation import plain_numbers, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


@dataclass(frozen=True, kw_only=True)
class Knockout(Experiment):
    name = "knockout"
    dims = {"top_tokens": ("module", "layer", "rank"), "top_tokens_clean": ("rank",)}

    span: int = 5
    positions: str = "subject_last"
    readout: str = "subject_last"
    top: int = 500

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The span", self.span, 1000)
        require_choice("positions", self.positions, ("subject_last", "all"))
        require_choice("readout", self.readout, ("subject_last", "last"))
        require_count("The number of top tokens", self.top, 5000)

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def labels(self) -> dict[str, list[str]]:
        return {"module": list(UPDATES)}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        positions = positions_of(self.positions, encoding)
        branches: list[Branch] = [
            ("clean", tuple((module, position, layer, layer + self.span, "zero") for position in positions))
            for module in UPDATES
            for layer in range(model.layers)
        ]
        read = encoding.last if self.readout == "last" else encoding.subject_last
        return {**scoring_case(encoding, [CLEAN, *branches]), "reads": [read], "targets": [0], "top_k": self.top}

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        tokens = top_tokens(model, answer)
        return {"top_tokens_clean": tokens[0], "top_tokens": tokens[1:].reshape(len(UPDATES), model.layers, -1)}
