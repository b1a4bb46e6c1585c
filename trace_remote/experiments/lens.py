"""The tokens that a token's state promotes after each layer, through the model's own final norm and head."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.errors import TraceError
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import Patch
from trace_remote.experiments.scores import TopTokens
from trace_remote.validation import plain_numbers, require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


@dataclass(frozen=True, kw_only=True)
class Lens(Experiment):
    """The experiment of `lens`, to pass to `study` or `run`.

    Args:
        top: How many tokens to keep.
        position: Whose state is read: "subject_last", "last", a token's index, or "all".

    Examples:
        >>> tr.run(model, tr.Lens(top=3), fact).subject_tokens.shape
        (1, 1, 6, 3)
    """

    name = "lens"

    top: int = 20
    position: str | int = "subject_last"

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The number of top tokens", self.top, 500)
        vars(self)["score"] = TopTokens(self.top, position=self.position)
        if self.position != "subject_last":
            vars(self)["name"] = "position_lens"

    def settings(self) -> dict[str, Any]:
        return {"top": self.top} | ({} if self.position == "subject_last" else {"readout": self.position})

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        if not model.layout["is_standard"] and not model.layout["lets_through"]:
            raise TraceError(
                f"The blocks of {model.name} do more than add terms to their input, so the lens can't hand an earlier "
                "layer's state on to the head: read the states with tr.activations."
            )
        if not model.layout.get("lets_through", True):
            raise TraceError(
                f"A hook in {model.name} writes to the residual stream, so it would add to the states of earlier "
                "layers on their way to the head: remove it for the lens."
            )

        def passed_on(layer: int) -> list[Patch]:
            """With every later update zeroed, a layer's state reaches the head as it is."""
            later = range(layer + 1, model.layers)
            return [Patch(term, later, self.position, "zero") for term in model.terms if model.layers_with(term, later)]

        name = "subject_tokens" if self.position == "subject_last" else "lens_tokens"
        return {name: Grid(passed_on, layer=range(model.layers))}

    _variables = grids  # the last layer's state is the clean run's
