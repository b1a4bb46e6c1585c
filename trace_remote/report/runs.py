"""What the page says of each run behind it: its facts, those that were left out, and its settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import xarray as xr

from trace_remote import analysis
from trace_remote.analysis.inputs import CORRUPTED, is_result, settings_of
from trace_remote.analysis.intervals import each_model
from trace_remote.report.marks import counted
from trace_remote.report.setting_names import experiment_name, setting_rows

PATCHED = ("restoration", "severing", "head_restoration", "controls")
"""The experiments that have a choice of score, corruption and direction."""


@dataclass(frozen=True)
class RunInView:
    experiment: str
    model: str
    results: xr.Dataset
    settings: dict[str, Any]
    facts: frozenset[str]
    """Their ids. For a selection, those of the facts that were kept."""
    sources: frozenset[str]


def runs_in(datasets: dict[str, xr.Dataset]) -> list[RunInView]:
    runs = []
    for experiment, dataset in datasets.items():
        for results in each_model(dataset):
            ids = results.prompt.values[results.skipped.values == "" if experiment == "selection" else ...]
            sources = frozenset(results.source.values) - {""}
            runs.append(
                RunInView(experiment, results.model.item(), results, settings_of(results), frozenset(ids), sources)
            )
    return runs


def describe_models(runs: list[RunInView], rates: xr.Dataset | None) -> dict[str, dict[str, Any]]:
    """`rates` are the objects rates, which rest on fewer facts than the knockout where the corpus lacks subjects."""
    models: dict[str, dict[str, Any]] = {}
    for run in runs:
        results, layers = run.results, int(run.results.n_layers)
        model = models.setdefault(run.model, {"layers": layers, "settings": {}, "counts": {}, "sources": set()})
        model["settings"][experiment_name(run.experiment)] = setting_rows(run.settings, layers)
        if run.experiment == "selection":
            skipped = results.isel(prompt=results.skipped.values != "")
            model |= {"n_asked": results.sizes["prompt"], "skipped": _listed(skipped, skipped.skipped.values)}
            continue
        model["sources"] |= run.sources
        count = str(len(run.facts))
        if is_result(results, run.experiment, CORRUPTED) and "score" not in results.dims:
            is_measured = analysis.is_measured(results).values
            missing, count = results.isel(prompt=~is_measured), str(is_measured.sum())
            names = [experiment_name(run.experiment)] * missing.sizes["prompt"]
            model.setdefault("unmeasured", []).extend(_listed(missing, names))
            model |= {} if "n_weak" in model else _weak_facts(results)
        elif "score_corrupted" in results and "score" in results.dims:
            count = str(int(results.score_corrupted.notnull().any("score").sum()))
        elif run.experiment == "knockout" and rates is not None:
            rated = rates.sel(model=run.model)
            if not rated.n_facts == rated.n_subjects == len(run.facts):
                count = f"{int(rated.n_facts)} ({counted(rated.n_subjects, 'subject')})"
        model["counts"].setdefault(count, []).append(experiment_name(run.experiment))
    return models


def _weak_facts(results: xr.Dataset) -> dict[str, Any]:
    measure = analysis.measure_of(results)
    if not measure.tells_weakness:
        return {"n_weak": "n/a"}
    weak = results.isel(prompt=analysis.weakly_corrupted(results).values)
    changes = zip(measure.read(weak, "clean").values, measure.read(weak, "corrupted").values, strict=True)
    notes = [f"{clean:.3g} clean, {corrupted:.3g} corrupted" for clean, corrupted in changes]
    return {"n_weak": len(notes), "weak": _listed(weak, notes), "quantity": measure.quantity}


def _listed(facts: xr.Dataset, notes: Any) -> list[tuple[str, str, str]]:
    return sorted(zip(facts.text.values, facts.object.values, notes, strict=True))
