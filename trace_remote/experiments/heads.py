"""Restoration and knockout of one attention head at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.experiments.between_runs import BetweenRuns
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.inner_sites import require_attention
from trace_remote.experiments.patches import DIRECTIONS, PLACES, Branch, Patch
from trace_remote.validation import plain_numbers, require_choice, require_count
from trace_remote.windows import layers_around

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


@dataclass(frozen=True, kw_only=True)
class _ByHead(Experiment):
    positions: str = "subject_last"
    window: int = 1

    def __post_init__(self) -> None:
        plain_numbers(self)
        require_choice("positions", self.positions, PLACES)
        require_count("The window", self.window, 1000)

    def settings(self) -> dict[str, Any]:
        return {"head_positions": self.positions, "head_window": self.window, **self._choices()}

    def _grid(self, model: Model, value: str, into: str) -> Grid:
        def branch(layer: int, head: int) -> Branch:
            layers = layers_around(layer, self.window, model.layers)
            return Branch(Patch("attn", layers, self.positions, value, heads=head), into=into)

        require_attention(model, heads=True)
        return Grid(branch, layer=range(model.layers), head=range(model.heads))


@dataclass(frozen=True, kw_only=True)
class HeadRestoration(_ByHead, BetweenRuns):
    """The experiment of `restore_heads`, to pass to `study` or `run`.

    Args:
        positions: Where a head is restored: "subject_last", "subject", "last" or "all".
        window: In how many layers the head of that number is restored together.
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: A `Noise` or a `Swap`.
        score: What is read from each run, such as `LogProbability()`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.

    Examples:
        >>> tr.run(model, tr.HeadRestoration(positions="last"), fact).p_head_restored.shape
        (1, 1, 6, 12)
    """

    name = "head_restoration"

    noise: Noise = DEFAULT_NOISE

    def __post_init__(self) -> None:
        _ByHead.__post_init__(self)
        BetweenRuns.__post_init__(self)

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        name = "head_restored" if self.direction == "denoise" else "head_held"
        return {name: self._grid(model, *DIRECTIONS[self.direction])}


@dataclass(frozen=True, kw_only=True)
class HeadKnockout(_ByHead):
    """The experiment of `knockout_heads`, to pass to `study` or `run`.

    Args:
        positions: Where a head is zeroed: "subject_last", "subject", "last" or "all".
        window: In how many layers the head of that number is zeroed together.

    Examples:
        >>> tr.run(model, tr.HeadKnockout(), fact).p_head_zeroed.shape
        (1, 1, 6, 12)
    """

    name = "head_knockout"

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        return {"head_zeroed": self._grid(model, "zero", "clean")}
