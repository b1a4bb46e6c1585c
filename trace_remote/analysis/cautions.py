"""Reasons to doubt a verdict, which lie in how its experiments were run."""

from __future__ import annotations

import xarray as xr

from trace_remote.analysis.inputs import settings_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.measure import Measure, is_measured, measure_of
from trace_remote.analysis.restoration import weakly_corrupted


def _measures(datasets: dict[str, xr.Dataset]) -> dict[str, Measure]:
    return {name: measure_of(dataset) for name, dataset in datasets.items() if name != "knockout"}


def unusual_measures(datasets: dict[str, xr.Dataset]) -> list[str]:
    return [
        f"The {name} measure{'s' * (name != 'controls')} {measure}"
        for name, measure in _measures(datasets).items()
        if measure.unusual()
    ]


def cautions(datasets: dict[str, xr.Dataset]) -> list[str]:
    found, measures = [], _measures(datasets)
    if len(set(measures.values())) > 1:
        found.append("The experiments were measured in different ways, which can itself make them disagree.")
    for name, dataset in datasets.items():
        chosen = [settings_of(single) for single in each_model(dataset)]
        for setting in ("window", "span", "noise"):
            if len({str(run.get(setting)) for run in chosen}) > 1:
                found.append(
                    f"The models' runs of {name} differ in their {setting}, which can itself make a difference."
                )
    measured = [
        (single.model.item(), settings_of(single)) for dataset in datasets.values() for single in each_model(dataset)
    ]
    for model in dict.fromkeys(name for name, _ in measured):
        for setting in ("weights", "adapter", "state", "chat", "bos", "lead_in"):
            if len({str(run.get(setting)) for name, run in measured if name == model}) > 1:
                found.append(f"The experiments on {model} differ in its {setting}: they are not of one model.")
    first = next((name for name, measure in measures.items() if measure.tells_weakness), None)
    for single in each_model(datasets[first]) if first else ():
        if 2 * (weak := int(weakly_corrupted(single).sum())) > (count := int(is_measured(single).sum())):
            found.append(
                f"{measure_of(single).corrupter.capitalize()} barely lowers p(object) in {weak} of "
                f"{single.model.item()}'s {count} facts, so there is little in them to restore."
            )
    return found
