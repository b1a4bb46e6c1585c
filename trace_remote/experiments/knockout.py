"""Knockout: zero a module's updates over a few layers, and see which tokens the subject's state still promotes."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.engine.layout import UPDATES
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import Patch
from trace_remote.experiments.scores import TopTokens
from trace_remote.validation import plain_numbers, require_choice, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


@dataclass(frozen=True, kw_only=True)
class Knockout(Experiment):
    """The experiment of `knockout`, to pass to `study` or `run`.

    Args:
        span: How many layers are zeroed together.
        positions: Where they are zeroed: "subject_last" or "all".
        readout: Whose final state is read: "subject_last" or "last".
        top: How many tokens to keep.

    Examples:
        >>> tr.run(model, tr.Knockout(span=2, top=10), fact).top_tokens.shape
        (1, 1, 2, 6, 10)
    """

    name = "knockout"
    _sets_attention_against_mlp = True

    span: int = 5
    positions: str = "subject_last"
    readout: str = "subject_last"
    top: int = 500

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The span", self.span, 1000)
        require_choice("positions", self.positions, ("subject_last", "all"))
        require_choice("readout", self.readout, ("subject_last", "last"))
        vars(self)["score"] = TopTokens(self.top, position=self.readout)

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        def zeroed(module: str, layer: int) -> Patch:
            return Patch(module, range(model.layers)[layer : layer + self.span], self.positions, "zero")

        return {"": Grid(zeroed, module=UPDATES, layer=range(model.layers))}
