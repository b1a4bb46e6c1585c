"""Severing: restore the last subject token's hidden state while one of its modules is kept from responding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from trace_remote.engine.layout import UPDATES
from trace_remote.errors import TraceError
from trace_remote.experiments.between_runs import BetweenRuns
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import DIRECTIONS, Branch, Patch
from trace_remote.validation import require_count

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


def severed(
    restored: int, module: str = "mlp", pinned: Iterable[int] = (), direction: str = "denoise"
) -> Branch | None:
    """Restore one layer's hidden state, with the module pinned in those layers. Nothing lies below layer 0."""
    source, into = DIRECTIONS[direction]
    # Up to the restored layer a pin would only write what is there already.
    above = [layer for layer in pinned if layer > restored]
    pins = [Patch(module, above, value=into)] if above else []
    return Branch([Patch("hidden", restored, value=source), *pins], into=into) if restored >= 0 else None


@dataclass(frozen=True)
class Severing(BetweenRuns):
    """The experiment of `sever`, to pass to `study` or `run`.

    Args:
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: A `Noise` or a `Swap`.
        score: What is read from each run, such as `LogProbability()`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.
        layers: The layer or the layers to pin. The default is all of them.

    Examples:
        >>> tr.run(model, tr.Severing(layers=[2, 3]), fact).p_severed.dims
        ('model', 'prompt', 'module', 'layer')
    """

    name = "severing"
    _sets_attention_against_mlp = True

    noise: Noise = DEFAULT_NOISE
    _: KW_ONLY
    layers: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers is not None:
            vars(self)["layers"] = tuple(self.layers) if isinstance(self.layers, Iterable) else (self.layers,)
            if not self.layers:
                raise TraceError("There is no layer to sever: name at least one, or leave layers unset for all.")
            for layer in self.layers:
                require_count("A layer to sever", layer, 10**4, least=0)

    def settings(self) -> dict[str, Any]:
        return {"layers": "all" if self.layers is None else sorted(set(map(int, self.layers))), **self._choices()}

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        layers, branch = range(model.layers), partial(severed, direction=self.direction)
        pinned = self.layers or layers
        require_count(f"A layer to sever in {model.name}", max(pinned), model.layers - 1, least=0)
        return {
            "unsevered": Grid(lambda layer: branch(layer), layer=layers),
            "severed": Grid(lambda module, layer: branch(layer, module, pinned), module=UPDATES, layer=layers),
            "severed_alone": Grid(
                lambda module, layer: branch(layer - 1, module, [layer]), module=UPDATES, layer=layers
            ),
        }
