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
        # Teacher forcing and greedy decoding agree up to and including the first wrong token.
        greedy = answer["top"][0, :, 0].tolist()
        wrong = next((index for index, token in enumerate(greedy) if token != encoding.object[index]), None)
        reason = "" if wrong is None else f"the model says {''.join(model.tokens.texts(greedy[: wrong + 1]))!r}"
        return {"p_clean": answer["p"].numpy()[0], "skipped": reason}
