"""What the page shows, section by section, from whichever experiments there are."""

from __future__ import annotations

import json
import logging
from collections import Counter
from typing import Any

import xarray as xr

from trace_remote import analysis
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


def sections(
    datasets: dict[str, xr.Dataset], gallery: Gallery, corpus: Any, k: int, threshold: float
) -> dict[str, Any]:
    content: dict[str, Any] = {"models": _describe_models(datasets), "weak_percent": round(100 * WEAK_DROP)}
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
        if "restoration" in datasets and (both := [model for model in severing.model.values if model in aie.model]):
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
        content["lens"] = [tables.subject_token_rows(own) for own in each_model(datasets["lens"])]
    if "evaluation" in datasets:
        content["edits"] = _edits_section(datasets["evaluation"], gallery, corpus)
    if "consistency" in datasets:
        answers = analysis.inconsistent_facts(datasets["consistency"])
        content["consistency"] = tables.consistency_rows(analysis.consistency_scores(datasets["consistency"]))
        content["inconsistent"] = [["Model", "Prompt", "Answer", "Expected"]]
        content["inconsistent"] += answers[["model", "wording", "answer", "object"]].values[:MOST_LISTED].tolist()
    return content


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
    noisy = datasets.get("restoration", datasets.get("severing"))
    corruptions = {} if noisy is None else {"Noise": noisy}
    if "variation_swap" in datasets:
        swapped = datasets["variation_swap"].sel(score="probability")
        corruptions["Swapped subject"] = swapped.rename(score_clean="p_clean", score_corrupted="p_corrupted")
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
    for own in each_model(evaluation.isel(generation=0)):
        columns = (own[name].values for name in ("text", "old", "object", "greedy", "failed", "generated"))
        for text, old, new, *cells in zip(*columns, strict=True):
            tried.setdefault(f"{text} {old} → {new}", []).append((own.model.item(), *cells))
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
        for own in each_model(dataset):
            model = models.setdefault(own.model.item(), {"layers": int(own.n_layers), "runs": {}, "sources": set()})
            if experiment == "selection":
                skipped = own.isel(prompt=own.skipped.values != "")
                model["n_skipped"] = skipped.sizes["prompt"]
                model["skipped"] = _listed(skipped, skipped.skipped.values)
                continue
            model["runs"][experiment] = {"facts": own.sizes["prompt"], **json.loads(own.metadata.item())}
            model["sources"].update(set(own.source.values) - {""})
            if "p_corrupted" in own and "weak" not in model:
                weak = own.isel(prompt=analysis.weakly_corrupted(own).values)
                changes = zip(weak.p_clean.values, weak.p_corrupted.values, strict=True)
                model["n_weak"] = weak.sizes["prompt"]
                model["weak"] = _listed(weak, [f"{clean:.3g} clean, {noisy:.3g} corrupted" for clean, noisy in changes])
    return models


def _listed(facts: xr.Dataset, notes: Any) -> list[tuple[str, str, str]]:
    return sorted(zip(facts.text.values, facts.object.values, notes, strict=True))[:MOST_LISTED]
