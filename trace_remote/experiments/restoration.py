"""Restoration: corrupt the subject, put one clean state back, and see how much of the fact returns."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from trace_remote.errors import TraceError
from trace_remote.experiments.between_runs import BetweenRuns, carried
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import Branch, positions_of
from trace_remote.validation import require_choice, require_count
from trace_remote.windows import FIFTH, layers_around

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


@dataclass(frozen=True)
class Restoration(BetweenRuns):
    """The experiment of `restore`, to pass to `study` or `run`.

    Args:
        positions: The tokens to restore: "all", or "subject_last" for the last subject token alone.
        window: How many layers of attention or MLP are restored together, or "fifth" for a fifth of the model's.
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: A `Noise` or a `Swap`.
        score: What is read from each run, such as `LogProbability()`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        direct: Measure both directions, which doubles the cost.

    Examples:
        >>> tr.run(model, tr.Restoration("subject_last", window=1), fact).p_restored.dims
        ('model', 'prompt', 'module', 'position', 'layer')
    """

    name = "restoration"

    positions: str = "all"
    window: int | str = FIFTH
    noise: Noise = DEFAULT_NOISE
    _: KW_ONLY
    direct: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("positions", self.positions, ("all", "subject_last"))
        if self.window != FIFTH:
            require_count("The window", self.window, 1000)
        if self.direct and self.direction != "denoise":
            raise TraceError("direct=True measures both directions already: leave out direction.")

    def settings(self) -> dict[str, Any]:
        return {"positions": self.positions, "window": self.window, "direct": self.direct, **self._choices()}

    def prepare(self, model: Model, weights: str) -> dict[str, Any]:
        """Also what an analysis has to know of unusual blocks."""
        blocks: dict[str, Any] = {} if model.has_attention_and_mlp else {"terms": list(model.terms)}
        blocks |= {"token_inputs": True} if model.layout.get("has_token_inputs") else {}
        return super().prepare(model, weights) | blocks

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        chosen = positions_of(self.positions, encoding)

        def branch(direction: str, module: str, position: int, layer: int) -> Branch | None:
            around = range(layer, layer + 1) if module == "hidden" else layers_around(layer, self.window, model.layers)
            layers = model.layers_with(module, around)
            return carried(direction, module, layers, position) if layers and position in chosen else None

        modules = ("hidden", *model.terms)
        dimensions = {"module": modules, "position": range(len(encoding.prompt)), "layer": range(model.layers)}
        return {
            name: Grid(partial(branch, direction), **dimensions)
            for name, direction in (("restored", "denoise"), ("held", "noise"))
            if self.direct or direction == self.direction
        }
