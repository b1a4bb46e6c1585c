"""The last-subject-token study again, under other reasonable choices, to see whether its conclusions survive them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trace_remote.engine.layout import UPDATES
from trace_remote.experiments.between_runs import carried
from trace_remote.experiments.controls import stage_grid
from trace_remote.experiments.corruptions import DEFAULT_NOISE, Noise, Swap, as_corruption
from trace_remote.experiments.experiment import Experiment
from trace_remote.experiments.grids import Grid
from trace_remote.experiments.patches import Branch
from trace_remote.experiments.scores import PROBABILITY, LogitDifference, LogProbability
from trace_remote.experiments.severing import severed
from trace_remote.windows import FIFTH, early_layers, layers_around

if TYPE_CHECKING:
    from trace_remote.data.fact import Fact
    from trace_remote.engine.patching.branches import Case
    from trace_remote.models.model import Model
    from trace_remote.models.tokens import Encoding


@dataclass(frozen=True)
class Variation(Experiment):
    """The controls' stages, and restoration and severing in the early layers, with three scores."""

    _sets_attention_against_mlp = True

    name: str  # type: ignore[misc]
    rivals: LogitDifference
    corruption: Noise | Swap = DEFAULT_NOISE
    windows: tuple[int | str, ...] = (FIFTH,)
    _may_lack_rivals = True

    def __post_init__(self) -> None:
        vars(self)["score"] = (PROBABILITY, LogProbability(), self.rivals)

    def settings(self) -> dict[str, Any]:
        corruption = (
            {"swaps": self.corruption.samples} if isinstance(self.corruption, Swap) else self.corruption._settings()
        )
        return {"pool": self.rivals._settings()["rivals"], **corruption, "controls": True}

    def grids(self, model: Model, encoding: Encoding) -> dict[str, Grid]:
        def restored(restored_window: int | str, module: str, layer: int) -> Branch:
            return carried("denoise", module, layers_around(layer, restored_window, model.layers))

        early = range(early_layers(model.layers))
        return {
            "restored": Grid(restored, restored_window=self.windows, module=UPDATES, layer=early),
            "stage": stage_grid(model),
            "below_restored": Grid(lambda layer: severed(layer - 1), layer=early),
            "severed_alone": Grid(
                lambda module, layer: severed(layer - 1, module, [layer]), module=UPDATES, layer=early
            ),
        }


class BosVariation(Variation):
    """With a beginning-of-sequence token if the model has none by default, and without if it has."""

    def plan(self, model: Model, fact: Fact, encoding: Encoding, prepared: dict[str, Any]) -> Case:
        leading, bos = model.tokens.leading, model.tokenizer.bos_token_id
        is_full = len(encoding.prompt + encoding.object) >= model.tokens.limit
        if model.tokens.chat or (not leading and bos is None) or is_full:
            return self._case(model, fact, encoding, prepared)
        prompt = encoding.prompt[len(leading) :] if leading else [bos, *encoding.prompt]
        shift = len(prompt) - len(encoding.prompt)
        start, end = encoding.subject_start + shift, encoding.subject_end + shift
        return super().plan(
            model, fact, replace(encoding, prompt=prompt, subject_start=start, subject_end=end), prepared
        )


def variations(pool: Iterable[Fact], noise: Noise = DEFAULT_NOISE) -> list[Experiment]:
    """Give the experiments of `--robust`, which repeat the study under other windows, scores and corruptions.

    Args:
        pool: The facts to draw swapped subjects and rival objects from.
        noise: The noise on the subject.

    Returns:
        Three experiments to add to those of a `study`. `analysis.varied_effects` reads their results.

    Examples:
        >>> [experiment.name for experiment in tr.variations(facts)]
        ['variation_noise', 'variation_swap', 'variation_bos']
    """
    rivals, corruption = LogitDifference(pool), as_corruption(noise)
    return [
        Variation("variation_noise", rivals, corruption, (FIFTH, 1, 10)),
        Variation("variation_swap", rivals, Swap(rivals.pool)),
        BosVariation("variation_bos", rivals, corruption),
    ]
