"""What the numbers of a result mean: its score, corruption and direction, and so its variables, signs and units."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

import numpy as np
import xarray as xr

from trace_remote.analysis.inputs import CORRUPTED, Results, dataset_of
from trace_remote.analysis.intervals import by_fact
from trace_remote.errors import TraceError

SCORES = {"probability": "p(object)", "log_probability": "log p(object)", "logit_difference": "logit difference"}
CORRUPTIONS = {"noise": "noise", "swap": "a swapped subject"}


@dataclass(frozen=True)
class Measure:
    """How effects were measured."""

    score: str = "probability"
    corruption: str = "noise"
    direction: str = "denoise"

    @property
    def quantity(self) -> str:
        """The score, in words."""
        return SCORES[self.score]

    @property
    def unit(self) -> str:
        return "points" if self.score == "probability" else "nats"

    @property
    def scale(self) -> int:
        """What turns an effect into `unit`s."""
        return 100 if self.score == "probability" else 1

    @property
    def sign(self) -> int:
        """How the score moves when a patch hits a state that matters."""
        return 1 if self.direction == "denoise" else -1

    @property
    def patched(self) -> str:
        return "restored" if self.sign > 0 else "corrupted"

    @property
    def patching(self) -> str:
        return "restoring" if self.sign > 0 else "corrupting"

    @property
    def corrupter(self) -> str:
        return CORRUPTIONS[self.corruption]

    @property
    def axis_label(self) -> str:
        return f"{'Rise' if self.sign > 0 else 'Fall'} in {self.quantity} ({self.unit})"

    @property
    def tells_weakness(self) -> bool:
        """Whether the score shows what share of p(object) the corruption takes away."""
        return self.score != "logit_difference"

    def __str__(self) -> str:
        return f"{self.quantity}, {self.patching} states, under {self.corrupter}"

    def read(self, results: xr.Dataset, run: str) -> xr.DataArray:
        """The score of one run, such as "clean"."""
        return results[f"{'p' if self.score == 'probability' else 'score'}_{run}"]

    def effect(self, results: xr.Dataset, run: str = "", *, of: str = "") -> xr.DataArray:
        """How far a patched run has moved from its own start towards the other run.

        By default the patched run is a restoration's; `of="head_"` gives that of single heads.
        """
        patched = self.read(results, run or of + ("restored" if self.sign > 0 else "held"))
        return patched - self.read(results, "corrupted") if self.sign > 0 else self.read(results, "clean") - patched

    def unusual(self) -> dict[str, str]:
        """The choices that are not the default."""
        return {name: value for name, value in asdict(self).items() if value != getattr(Measure, name)}

    def label[Labelled: (xr.Dataset, xr.DataArray)](self, result: Labelled) -> Labelled:
        """As coordinates, which outlast arithmetic and selection, so that a figure can tell what it is given."""
        return result.assign_coords(self.unusual())


def measure_of(results: Results | xr.DataArray) -> Measure:
    """How a result's effects were measured, and so in which unit they are.

    Models that were measured in different ways are refused, since their effects can't be compared.

    Args:
        results: An experiment's dataset, or what an analysis made of it; or a store, for its restoration or severing.

    Returns:
        An object with the names of the `score`, the `corruption` and the `direction`. Its `unit` is "points" or "nats",
        and an effect times its `scale` is in that unit.

    Examples:
        >>> measure = tr.analysis.measure_of(tr.analysis.aie(store))
        >>> measure.score, measure.unit, measure.scale
        ('probability', 'points', 100)
    """
    if not isinstance(results, xr.Dataset | xr.DataArray):
        results = dataset_of(results, "restoration", "severing", variables=CORRUPTED)
    settings = [json.loads(text) for text in np.ravel(results.coords.get("metadata", []))]
    chosen = {}
    for name, default in asdict(Measure()).items():
        values = np.ravel(results[name]) if name in results.coords else [run.get(name, default) for run in settings]
        if len(found := sorted(set(map(str, values)) or {default})) > 1:
            raise TraceError(
                f"These results differ in their {name} ({', '.join(found)}), so their effects can't be compared: "
                f"keep those that agree, with .sel(...), or with --where {name}={min(set(found) - {default})}."
            )
        chosen[name] = found[0]
    if chosen["score"] not in SCORES:
        raise TraceError(f"The score {chosen['score']} is no number, so it has no effects: read its variables as such.")
    return Measure(**chosen)


def is_measured(results: Results) -> xr.DataArray:
    """Which facts have numbers. A fact has none if there was no subject to swap in, or no rival object.

    Args:
        results: The dataset of an experiment that has a corrupted run, or a store with a restoration or a severing.

    Returns:
        True or False, by model and fact. Averages are over the facts that are True.

    Examples:
        >>> int(tr.analysis.is_measured(store).sum())
        6
    """
    results = dataset_of(results, "restoration", "severing", variables=CORRUPTED)
    return by_fact(lambda facts: measure_of(facts).read(facts, "corrupted"), results).notnull().compute()
