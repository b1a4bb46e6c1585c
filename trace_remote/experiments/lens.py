"""The tokens that the subject's state promotes after each layer, through the model's own final norm and head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import Experiment, scoring_case, top_tokens
from trace_remote.store.schema import UPDATES
from trace_remote.validation import plain_numbers, require_count

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


@dataclass(frozen=True, kw_only=True)
class Lens(Experiment):
    name = "lens"
    dims = {"subject_tokens": ("layer", "rank")}

    top: int = 20

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The number of top tokens", self.top, 500)

    def settings(self) -> dict[str, Any]:
        return {"top": self.top}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        if not model.layout.get("lets_through", True):
            raise TraceError(
                f"A hook in {model.name} writes to the residual stream, so it would add to the states of earlier "
                "layers on their way to the head: remove it for the lens."
            )
        return {}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        # With every later update zeroed, a layer's state reaches the head as it is.
        branches: list[Branch] = [
            ("clean", tuple((module, encoding.subject_last, layer + 1, model.layers, "zero") for module in UPDATES))
            for layer in range(model.layers)
        ]
        return {**scoring_case(encoding, branches), "reads": [encoding.subject_last], "targets": [0], "top_k": self.top}

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        return {"subject_tokens": top_tokens(model, answer)}
