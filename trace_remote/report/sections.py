"""What the page shows, section by section, from whichever experiments there are."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

import xarray as xr

from trace_remote import analysis
from trace_remote.analysis.inputs import CORRUPTED, is_result, settings_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.objects import NoCorpusError
from trace_remote.analysis.restoration import WEAK_DROP
from trace_remote.errors import UnreachableError
from trace_remote.report import attention, comparison, figures, tables
from trace_remote.report.explorer import explorer_data
from trace_remote.report.gallery import Gallery

log = logging.getLogger(__name__)

MOST_LISTED = 500
MOST_EDITS = 100
MOST_RELATIONS = 40
PATCHED = ("restoration", "severing", "head_restoration")
"""The experiments that have a choice of score, corruption and direction."""


def sections(
    datasets: dict[str, xr.Dataset], gallery: Gallery, corpus: Any, k: int, threshold: float
) -> dict[str, Any]:
    content: dict[str, Any] = {"models": _describe_models(datasets), "weak_percent": round(100 * WEAK_DROP)}
    datasets, content["notes"] = _with_measurements(datasets)
    measures = content["measures"] = {name: analysis.measure_of(datasets[name]) for name in PATCHED if name in datasets}
    if "restoration" in datasets:
        aie = analysis.aie(datasets["restoration"])
        content["restoration"] = gallery.add_all(
            "restoration", figures.restoration_maps, comparison.restoration_grid, aie
        )
        content["traces"] = explorer_data(datasets["restoration"])
        content["gini"] = gallery.add("gini", figures.gini_bars(analysis.gini(aie)))
    if "severing" in datasets:
        severing = datasets["severing"]
        content["severing"] = gallery.add_all(
            "severing", figures.severing_bars, comparison.severing_grid, analysis.severed_aie(severing)
        )
        if measures.get("restoration", measures["severing"]) != measures["severing"]:
            content["notes"].append(
                "There is no drop rate, since restoration and severing were measured in different ways."
            )
        elif "restoration" in datasets and (both := [model for model in severing.model.values if model in aie.model]):
            rates = analysis.drop_rate(aie, severing.sel(model=both))
            content["drop_rates"] = tables.drop_rate_rows(rates)
            content["drop_figure"] = gallery.add("drop-rate", figures.drop_rate_table(rates))
    if "knockout" in datasets:
        content["knockout"] = _knockout_section(datasets["knockout"], gallery, corpus, k, threshold)
    compared: dict[str, xr.Dataset] = {name: datasets[name] for name in ("restoration", "severing") if name in datasets}
    if "by_fact" in content.get("knockout", ()):
        compared["knockout"] = content["knockout"]["by_fact"]
    if compared:
        content["answer"] = _answer_section(analysis.early_effects(compared), gallery)
    content["robustness"] = _robustness_section(datasets, gallery)
    content["heads"] = [
        figure
        for name in ("head_restoration", "head_knockout")
        if name in datasets
        for figure in gallery.add_each(name, attention.head_map, analysis.head_effects(datasets[name]))
    ]
    if "edge_knockout" in datasets:
        edges = analysis.edge_effects(datasets["edge_knockout"])
        content["edges"] = gallery.add_each("edges", attention.edge_curves, edges)
    if "lens" in datasets:
        content["lens"] = [tables.subject_token_rows(results) for results in each_model(datasets["lens"])]
    if "evaluation" in datasets:
        content["edits"] = _edits_section(datasets["evaluation"], gallery, corpus)
    if "consistency" in datasets:
        answers = analysis.inconsistent_facts(datasets["consistency"])
        content["consistency"] = tables.consistency_rows(analysis.consistency_scores(datasets["consistency"]))
        content["inconsistent"] = [["Model", "Prompt", "Answer", "Expected"]]
        content["inconsistent"] += answers[["model", "wording", "answer", "object"]].values[:MOST_LISTED].tolist()
    return content


def _with_measurements(datasets: dict[str, xr.Dataset]) -> tuple[dict[str, xr.Dataset], list[str]]:
    """Without the models that have no numbers to show; and a note on each."""
    kept, notes = dict(datasets), []
    for name in filter(datasets.__contains__, PATCHED):
        has_any = analysis.is_measured(datasets[name]).any("prompt")
        notes += [
            f"The {name} of {model} is left out: none of its facts has another subject to swap in, or a rival object."
            for model in has_any.model.values[~has_any.values]
        ]
        kept[name] = datasets[name].sel(model=has_any.model.values[has_any.values])
    return {name: dataset for name, dataset in kept.items() if dataset.sizes["model"]}, notes


def _answer_section(effects: xr.DataArray, gallery: Gallery) -> dict[str, Any]:
    shares = analysis.recall_shares(effects)
    section: dict[str, Any] = {
        "sentences": analysis.verdicts(effects),
        "figure": gallery.add("shares", comparison.share_intervals(shares)),
        "shares": tables.finding_rows(shares, "attn_share", "model"),
    }
    if effects.sizes["model"] > 1:
        section["pairs"] = tables.finding_rows(analysis.share_differences(effects), "difference", "first", "second")
    if len(set(effects.relation.values)) > 1:
        largest = [name for name, _ in Counter(effects.relation.values).most_common(MOST_RELATIONS)]
        effects = effects.isel(prompt=effects.relation.isin(largest).values)
        section["n_relations"] = len(largest)
        by_relation = analysis.recall_shares(effects, by_relation=True)
        section["relations"] = tables.finding_rows(by_relation, "attn_share", "relation", "model")
    return section


def _robustness_section(datasets: dict[str, xr.Dataset], gallery: Gallery) -> dict[str, Any]:
    section: dict[str, Any] = {}
    if any(name.startswith("variation_") for name in datasets):
        varied = analysis.varied_effects(datasets)
        shares = analysis.recall_shares(varied)
        section["sentences"] = analysis.robustness(varied)
        section["figure"] = gallery.add("robustness", comparison.robustness_panel(shares))
        section["shares"] = tables.finding_rows(shares, "attn_share", "model", "choice")
    corruptions, score = {}, "probability"
    if (first := datasets.get("restoration", datasets.get("severing"))) is not None:
        measure = analysis.measure_of(first)
        corruptions, score = {measure.corrupter.capitalize(): first}, measure.score
    if "variation_swap" in datasets:
        swapped = datasets["variation_swap"].sel(score=score)
        names = {"score_clean": "p_clean", "score_corrupted": "p_corrupted"} if score == "probability" else {}
        corruptions.setdefault("A swapped subject", swapped.rename(names))
    if corruptions:
        section["totals"] = gallery.add("total-effects", comparison.total_effects(corruptions))
    return section


def _edits_section(evaluation: xr.Dataset, gallery: Gallery, corpus: Any) -> dict[str, Any]:
    try:
        scores = analysis.edit_scores(evaluation, corpus)
    except UnreachableError as error:
        log.warning("The report has no RS. %s", error)
        scores = analysis.edit_scores(evaluation)
    # By request, a row for each model.
    tried: dict[str, list[tuple[str, ...]]] = {}
    for results in each_model(evaluation.isel(generation=0)):
        columns = (results[name].values for name in ("text", "old", "object", "greedy", "failed", "generated"))
        for text, old, new, *cells in zip(*columns, strict=True):
            tried.setdefault(f"{text} {old} → {new}", []).append((results.model.item(), *cells))
    header = ("Model", "Greedy", "Failed", "Generated")
    requests = [(title, any(row[2] for row in rows), [header, *rows]) for title, rows in tried.items()]
    # Failures first: they are what a reader looks for.
    requests = sorted(requests, key=lambda request: not request[1])[:MOST_EDITS]
    figure = gallery.add("edits", figures.edit_score_bars(scores))
    table = tables.edit_score_rows(scores)
    return {"figure": figure, "rows": table, "scores": list(zip(*table, strict=True)), "requests": requests}


def _knockout_section(knockout: xr.Dataset, gallery: Gallery, corpus: Any, k: int, threshold: float) -> dict[str, Any]:
    try:
        by_fact = analysis.fact_rates(knockout, corpus, k, threshold)
    except (NoCorpusError, UnreachableError) as error:
        log.warning("The report has no objects rate. %s `report` adds it without running the model again.", error)
        return {"corpus": None, "problem": str(error)}
    rates = analysis.objects_rate(by_fact)
    covered = rates.isel(model=rates.n_subjects.values > 0)
    return {
        **rates.attrs,
        "by_fact": by_fact,
        "figures": gallery.add_all("objects-rate", figures.objects_rate_curves, comparison.objects_rate_grid, covered),
        "coverage": list(zip(rates.model.values, rates.n_subjects.values, rates.n_missing.values, strict=True)),
    }


def _describe_models(datasets: dict[str, xr.Dataset]) -> dict[str, dict[str, Any]]:
    models: dict[str, dict[str, Any]] = {}
    for experiment, dataset in datasets.items():
        for results in each_model(dataset):
            model = models.setdefault(
                results.model.item(), {"layers": int(results.n_layers), "runs": {}, "sources": set()}
            )
            if experiment == "selection":
                skipped = results.isel(prompt=results.skipped.values != "")
                model["n_skipped"] = skipped.sizes["prompt"]
                model["skipped"] = _listed(skipped, skipped.skipped.values)
                continue
            model["runs"][experiment] = {"facts": results.sizes["prompt"], **settings_of(results)}
            model["sources"].update(set(results.source.values) - {""})
            if experiment in PATCHED:
                is_measured = analysis.is_measured(results).values
                model["runs"][experiment]["facts"] = int(is_measured.sum())
                missing = results.isel(prompt=~is_measured)
                model.setdefault("unmeasured", []).extend(_listed(missing, [experiment] * missing.sizes["prompt"]))
                model["n_unmeasured"] = model.get("n_unmeasured", 0) + missing.sizes["prompt"]
            if is_result(results, experiment, CORRUPTED) and "score" not in results.dims and "weak" not in model:
                model |= _weak_facts(results)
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
    return sorted(zip(facts.text.values, facts.object.values, notes, strict=True))[:MOST_LISTED]
