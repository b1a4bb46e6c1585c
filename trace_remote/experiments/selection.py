"""Selection: does greedy decoding give the object?"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trace_remote.experiments.experiment import CLEAN, Experiment, scoring_case

if TYPE_CHECKING:
    from trace_remote.engine.branches import Answer, Case
    from trace_remote.engine.model import Model
    from trace_remote.facts.fact import Fact
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record


class Selection(Experiment):
    name = "selection"

    def settings(self) -> dict[str, Any]:
        return {}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        return {**scoring_case(encoding, [CLEAN]), "top_k": 1}

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        greedy = answer["top"][0, :, 0].tolist()
        said = model.tokens.greedy_text(encoding.object, greedy)
        reason = "" if greedy == encoding.object else f"the model says {said!r}"
        return {"p_clean": answer["p"].numpy()[0], "skipped": reason}
