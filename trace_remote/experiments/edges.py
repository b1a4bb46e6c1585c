"""Edge knockout: stop the last token attending to some tokens over a few layers, and see what the fact loses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import Patch, positions_of
from trace_remote.validation import plain_numbers, require_count
from trace_remote.windows import layers_around

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


@dataclass(frozen=True, kw_only=True)
class EdgeKnockout(Experiment):
    """The experiment of `knockout_edges`, to pass to `study` or `run`.

    Args:
        window: In how many layers an edge is cut together.

    Examples:
        >>> tr.run(model, tr.EdgeKnockout(window=3), fact).edge.values.tolist()
        ['subject', 'others', 'itself']
    """

    name = "edge_knockout"

    window: int = 9

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_count("The window", self.window, 1000)

    def settings(self) -> dict[str, Any]:
        return {"edge_window": self.window}

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        subject = positions_of("subject", encoding)
        others = [position for position in range(encoding.last) if position not in subject]
        edges: dict[str, Sequence[int]] = {"subject": subject, "others": others, "itself": [encoding.last]}

        def cut(edge: str, layer: int) -> Patch | None:
            if not 0 < len(edges[edge]) <= encoding.last:  # the prompt lacks it, or nothing would be left to attend to
                return None
            layers = layers_around(layer, self.window, model.layers)
            return Patch("attn", layers, "last", "zero", attending_to=edges[edge])

        return {"edge_cut": Grid(cut, edge=edges, layer=range(model.layers))}
