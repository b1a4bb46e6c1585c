"""Edge knockout: stop the last token attending to some tokens over a few layers, and see what the fact loses."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from trace_remote.experiments.experiment import CLEAN, Experiment, require_attention, scoring_case
from trace_remote.validation import plain_numbers, require_count
from trace_remote.windows import window_at

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Answer, Case
    from trace_remote.engine.patching.branches import WireBranch as Branch
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding
    from trace_remote.store.schema import Record

EDGES = ("subject", "others", "itself")


def _keys(encoding: Encoding) -> dict[str, tuple[int, ...]]:
    """The tokens to hide, for the edges that this prompt has. A token must be left something to attend to."""
    subject = range(encoding.subject_start, encoding.subject_end)
    hidden = (subject, [at for at in range(encoding.last) if at not in subject], [encoding.last])
    return {edge: tuple(keys) for edge, keys in zip(EDGES, hidden, strict=True) if 0 < len(keys) <= encoding.last}


@dataclass(frozen=True, kw_only=True)
class EdgeKnockout(Experiment):
    name = "edge_knockout"
    dims = {"p_edge_cut": ("edge", "layer")}

    window: int = 9

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The window", self.window, 1000)

    def settings(self) -> dict[str, Any]:
        return {"edge_window": self.window}

    def labels(self) -> dict[str, list[str]]:
        return {"edge": list(EDGES)}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        require_attention(model, heads=False)
        return {}

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        branches: list[Branch] = [
            ("clean", ((("edges", keys), encoding.last, *window_at(layer, self.window, model.layers), "zero"),))
            for keys in _keys(encoding).values()
            for layer in range(model.layers)
        ]
        return scoring_case(encoding, [CLEAN, *branches])

    def label(self, model: Model, encoding: Encoding, answer: Answer) -> Record:
        p = answer["p"].numpy()
        cut = np.full((len(EDGES), model.layers), np.nan, dtype=p.dtype)
        cut[[EDGES.index(edge) for edge in _keys(encoding)]] = p[1:].reshape(-1, model.layers)
        return {"p_clean": p[0], "p_edge_cut": cut}
