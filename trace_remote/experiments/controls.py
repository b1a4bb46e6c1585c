"""Controls: tell the first block from the rest, and a module that supplies the fact from one that only feeds it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trace_remote.engine.layout import UPDATES
from trace_remote.experiments.between_runs import BetweenRuns
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import DIRECTIONS, Branch, Patch
from trace_remote.windows import stages

if TYPE_CHECKING:
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding

PINS = ("nothing", "other", "rest")


def _branch(model: Model, direction: str, restored: str, layers: range, pinned: str) -> Branch:
    source, into = DIRECTIONS[direction]
    modules = UPDATES if restored == "both" else (restored,)
    patches = [Patch(module, layers, value=source) for module in modules]
    for module in UPDATES:
        # A pin before the first restored term would only write what is there already.
        first = layers.stop if module in modules else layers.start + (module == "attn")
        if first < model.layers and (pinned == "rest" or (pinned == "other" and module not in modules)):
            patches.append(Patch(module, range(first, model.layers), value=into))
    return Branch(patches, into=into)


def stage_grid(model: Model, direction: str = "denoise") -> Grid:
    layers_of = stages(model.layers)

    def branch(restored: str, stage: str, pinned: str) -> Branch | None:
        makes_sense = (restored, pinned) != ("both", "other") and (pinned != "rest" or stage == "first")
        layers = layers_of[stage]
        return _branch(model, direction, restored, layers, pinned) if makes_sense and layers else None

    return Grid(branch, restored=(*UPDATES, "both"), stage=layers_of, pinned=PINS)


@dataclass(frozen=True)
class Controls(BetweenRuns):
    """Restore the last subject token's attention or MLP in the ways that a study's verdict rests on.

    `p_single` restores one layer at a time. `p_stage` restores all the layers of a stage together: the "first" block,
    the "later" early layers, all the "early" ones, which are the first half, or the "late" ones. `pinned` says what is
    kept from responding at that token: "nothing", the "other" module, or, for the first block, all the "rest".

    Args:
        noise: The noise on the subject. It is short for `corruption=`.
        corruption: A `Noise` or a `Swap`.
        score: What is read from each run, such as `LogProbability()`.
        direction: "denoise" writes clean values into the corrupted run, and "noise" the reverse.

    Examples:
        >>> tr.run(model, tr.Controls(tr.Noise(samples=1)), fact).p_stage.dims
        ('model', 'prompt', 'restored', 'stage', 'pinned')
    """

    name = "controls"
    _sets_attention_against_mlp = True

    noise: Noise = DEFAULT_NOISE

    def settings(self) -> dict[str, Any]:
        return self._choices()

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        def single(module: str, layer: int, pinned: str) -> Branch | None:
            return None if pinned == "rest" else _branch(model, self.direction, module, range(layer, layer + 1), pinned)

        return {
            "single": Grid(single, module=UPDATES, layer=range(model.layers), pinned=PINS),
            "stage": stage_grid(model, self.direction),
        }
