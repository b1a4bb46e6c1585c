"""One model's controls, in plain words."""

from __future__ import annotations

from typing import Any

import xarray as xr

from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.controls import ENOUGH_FACTS, MATTERS
from trace_remote.analysis.measure import measure_of
from trace_remote.analysis.share_verdicts import MODULE_NAMES
from trace_remote.layer_names import layers_named
from trace_remote.windows import stages

AFTER_FIRST = {
    "mlp": "the MLPs supply the fact",
    "attn": "attention supplies the fact",
    "both": "attention and the MLPs both supply the fact",
    "together": "neither attention nor the early MLPs supply much alone, but together they do",
    "neither": "neither attention nor the early MLPs supply much",
    "unclear": "it is unclear which module supplies the fact",
}
_ONE = {"attn": "attention", "mlp": "MLP"}


class Account:
    """Of `control_effects` for one model."""

    def __init__(self, summary: xr.Dataset) -> None:
        self._summary, self._measure = summary, measure_of(summary)
        self._layers = stages(int(summary.n_layers))
        self._verb = "restore" if self._measure.sign > 0 else "take"
        self.name, self.count, self.supplier = summary.model.item(), int(summary.n_facts), summary.supplier.item()

    def _size(self, restored: str, stage: str, pinned: str) -> str:
        return self._summary.size_class.sel(restored=restored, stage=stage, pinned=pinned).item()

    def _is_lost(self, module: str, stage: str, control: tuple[str, str]) -> bool:
        """Whether that control, a stage and a pin, leaves little of a module's effect, and less than half of it."""
        effect = self._summary.effect.sel(restored=module)
        left = effect.sel(stage=control[0], pinned=control[1]) / effect.sel(stage=stage, pinned="nothing")
        return self._size(module, *control) == "little" and bool(left < 0.5)

    def _amount(self, mean: Any, low: Any, high: Any) -> str:
        scale = self._measure.scale
        return with_interval(scale * mean, scale * low, scale * high, digits=1 + (self._measure.unit == "nats"))

    def _named(self, stage: str) -> str:
        return layers_named(self._layers[stage][0], self._layers[stage][-1])

    def _effect(self, restored: str, stage: str, pinned: str) -> str:
        cell = self._summary.sel(restored=restored, stage=stage, pinned=pinned)
        return self._amount(cell.effect, cell.low, cell.high)

    @property
    def obstacle(self) -> str:
        """Why there can be no finding, if that is so."""
        if self.count < ENOUGH_FACTS:
            return f"it takes at least {ENOUGH_FACTS} facts to say, and it has {self.count}"
        if self._summary.share.isnull().all():
            return f"{self._measure.corrupter} does not clearly lower {self._measure.quantity}"
        return ""

    @property
    def first_block(self) -> str:
        return self._size("both", "first", "nothing")

    @property
    def first_suppliers(self) -> list[str]:
        """The first block's terms whose effect needs none of that token's later terms."""
        return [module for module in _ONE if self._size(module, "first", "rest") == "clear"]

    def headline(self) -> str:
        if self.obstacle:
            return f"{self.name} is unclear: {self.obstacle}."
        share = float(self._summary.share.sel(restored="both", stage="first", pinned="nothing"))
        first = f"the first block alone {self._verb}s {share:z.0f}% of the total effect"
        if suppliers := self.first_suppliers:
            terms = " and its ".join(_ONE[module] for module in suppliers)
            first += f", and its {terms} suppl{'y' if len(suppliers) > 1 else 'ies'} the fact directly"
        after = f" After it, {AFTER_FIRST[self.supplier]}." if self._layers["later"] else ""
        return f"{self.name}: at the last subject token, {first}.{after}"

    def details(self) -> list[str]:
        summary, measure = self._summary, self._measure
        total = self._amount(summary.total, summary.total_low, summary.total_high)
        sentences = [
            f"On {self.count} fact{'s' * (self.count != 1)}, {measure.corrupter} lowers {measure.quantity} by {total} "
            f"{measure.unit}: that is the total effect.",
            f"The first block (layer 0) {self._verb}s {self._effect('both', 'first', 'nothing')} of it. "
            + " ".join(map(self._first_term, _ONE)),
        ]
        if self._layers["later"]:
            sentences.append(self._stage("later") + self._strongest_layer())
            sentences += [
                self._all_early(module) for module in _ONE if self._size(module, "early", "nothing") == "clear"
            ]
        if "clear" in (self._size(module, "late", "other") for module in _ONE):
            sentences.append(self._stage("late"))
        return sentences

    def overlooked(self, peaks: xr.Dataset | None) -> str:
        """A warning for the headline, if a stage's layers cancel out while some window of them has a large effect.

        `peaks` are restoration's at the last subject token, among the windows that leave out layer 0.
        """
        if peaks is None or self.obstacle or self.supplier not in ("neither", "together"):
            return ""
        total = float(self._summary.total)
        return "".join(
            f" But {MODULE_NAMES[module]} of {layers_named(peak.first_layer, peak.last_layer)} "
            f"{self._verb}{'s' * (module == 'attn')} {100 * float(peak.peak) / total:.0f}% with nothing pinned."
            for module in _ONE
            if (peak := peaks.sel(module=module)).low > MATTERS / 100 * total
        )

    def _first_term(self, module: str) -> str:
        alone = f"Its {_ONE[module]} alone {self._verb}s {self._effect(module, 'first', 'nothing')}"
        if self._size(module, "first", "nothing") != "clear":
            return f"{alone}."
        if module == "attn" and self._is_lost(module, "first", ("first", "other")):
            return (
                f"{alone}, but {self._effect(module, 'first', 'other')} with the MLPs pinned, so it mainly feeds them."
            )
        pinned = f"{self._effect(module, 'first', 'rest')} with all that token's later terms pinned"
        if self._is_lost(module, "first", ("first", "rest")):
            return f"{alone}, but {pinned}, so it mainly feeds them."
        return f"{alone}, and {pinned}."

    def _stage(self, stage: str) -> str:
        return (
            f"In {self._named(stage)}, the MLPs {self._verb} {self._effect('mlp', stage, 'other')} with "
            f"attention pinned, and attention {self._effect('attn', stage, 'other')} with the MLPs pinned. "
            f"Together they {self._verb} {self._effect('both', stage, 'nothing')}."
        )

    def _all_early(self, module: str) -> str:
        """What a wide window would show, and what is left of it under each control."""
        (other,) = _ONE.keys() - {module}
        controls = {
            "needs the first block": ("later", "nothing"),
            f"works mainly through {MODULE_NAMES[other]}": ("early", "other"),
        }
        failed = [words for words, cell in controls.items() if self._is_lost(module, "early", cell)]
        whole, later, pinned = (self._effect(module, *cell) for cell in (("early", "nothing"), *controls.values()))
        return (
            f"A window over {MODULE_NAMES[module]} of {self._named('early')} {self._verb}s {whole}. "
            f"Without layer 0 that is {later}, and with {MODULE_NAMES[other]} pinned it is {pinned}."
        ) + f" So it {' and '.join(failed)}." * bool(failed)

    def _strongest_layer(self) -> str:
        singles = self._summary.sel(pinned="nothing", layer=list(self._layers["later"]))
        if singles.single.isnull().all():
            return ""
        best = singles.isel(abs(singles.single).argmax(...))
        return (
            f" The strongest single layer there is {_ONE[best.module.item()]} {best.layer.item()}, with "
            f"{self._amount(best.single, best.single_low, best.single_high)}."
        )
