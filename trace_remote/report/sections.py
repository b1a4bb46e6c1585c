"""What the page shows, section by section, from whichever experiments there are."""

from __future__ import annotations

import functools
import logging
import math
from typing import Any

import numpy as np
import xarray as xr

from trace_remote import analysis
from trace_remote.analysis.blocks import set_apart, without_verdict
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.objects import THRESHOLD, K, NoCorpusError
from trace_remote.analysis.restoration import WEAK_DROP
from trace_remote.errors import UnreachableError
from trace_remote.report import attention, comparison, figures, tables
from trace_remote.report.answer import answer_section
from trace_remote.report.explorer import explorer_data
from trace_remote.report.flags import Option
from trace_remote.report.gallery import Gallery
from trace_remote.report.peak_tables import head_rows, peak_rows
from trace_remote.report.repeat import repeat_section
from trace_remote.report.runs import PATCHED, RunInView, describe_models, runs_in
from trace_remote.report.setting_names import setting_value

log = logging.getLogger(__name__)

MOST_EDITS = 100


def sections(
    datasets: dict[str, xr.Dataset], gallery: Gallery, corpus: Any, k: int, threshold: float
) -> dict[str, Any]:
    runs = runs_in(datasets)
    peaks: dict[str, Any] = {}
    content: dict[str, Any] = {
        "weak_percent": round(100 * WEAK_DROP),
        "said": functools.partial(_said, runs),
        "peaks": peaks,
    }
    content["grouping"] = _grouping(runs)
    datasets, content["notes"] = _with_measurements(datasets)
    measures = content["measures"] = {name: analysis.measure_of(datasets[name]) for name in PATCHED if name in datasets}
    if "restoration" in datasets:
        content["traces"] = explorer_data(datasets["restoration"])
    usual, apart = set_apart(datasets)
    datasets = dict(usual)
    content["notes"] += map(without_verdict, apart)
    content["other_blocks"] = [_other_blocks_section(single, gallery) for single in apart]
    if "restoration" in datasets:
        aie = analysis.aie(datasets["restoration"])
        content["restoration"] = gallery.add_all(
            "restoration", figures.restoration_maps, comparison.restoration_grid, aie
        )
        peaks |= _restoration_peaks(aie)
        content["gini"] = gallery.add("gini", figures.gini_bars(analysis.gini(aie)))
    if "severing" in datasets:
        severing, severed = datasets["severing"], analysis.severed_aie(datasets["severing"])
        peaks["severing"] = peak_rows(severed, f"AIE ({measures['severing'].unit})", measures["severing"].scale)
        content["severing"] = gallery.add_all("severing", figures.severing_bars, comparison.severing_grid, severed)
        if measures.get("restoration", measures["severing"]) != measures["severing"]:
            content["notes"].append(
                "There is no drop rate, since restoration and severing were measured in different ways."
            )
        elif "restoration" in datasets and (both := [model for model in severing.model.values if model in aie.model]):
            rates = analysis.drop_rate(aie, severing.sel(model=both)).assign(n_facts=severed.n_facts)
            content["drop_rates"] = tables.drop_rate_rows(rates)
            content["drop_figure"] = gallery.add("drop-rate", figures.drop_rate_table(rates))
    if "knockout" in datasets:
        content["knockout"] = _knockout_section(datasets["knockout"], gallery, corpus, k, threshold)
    rated = {"knockout": content["knockout"]["by_fact"]} if "by_fact" in content.get("knockout", ()) else {}
    content["answer"] = answer_section(
        {name: datasets[name] for name in datasets if name != "knockout"} | rated, gallery
    )
    content["robustness"] = _robustness_section(datasets, gallery)
    content["heads"] = [
        heads
        for name in ("head_restoration", "head_knockout")
        if name in datasets
        for heads in _heads_sections(name, datasets[name], gallery)
    ]
    if "edge_knockout" in datasets:
        edges = analysis.edge_effects(datasets["edge_knockout"])
        content["edges"] = gallery.add_each("edges", attention.edge_curves, edges)
        peaks["edges"] = peak_rows(edges, "Change in p(object) (%)", lowest=True)
    if "lens" in datasets:
        content["lens"] = [
            (tables.subject_token_rows(results), results.sizes["prompt"]) for results in each_model(datasets["lens"])
        ]
    if "evaluation" in datasets:
        content["edits"] = _edits_section(datasets["evaluation"], gallery, corpus)
    if "consistency" in datasets:
        answers = analysis.inconsistent_facts(datasets["consistency"])
        content["consistency"] = tables.consistency_rows(analysis.consistency_scores(datasets["consistency"]))
        content["inconsistent"] = [["Model", "Prompt", "Answer", "Expected"]]
        content["inconsistent"] += answers[["model", "wording", "answer", "object"]].values.tolist()
    knockout = content.get("knockout", {})
    content["models"] = describe_models(runs, knockout.get("rates"))
    content["repeat"] = repeat_section(runs, _report_options(knockout))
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


def _restoration_peaks(aie: xr.Dataset) -> dict[str, list[list[str]]]:
    measure, aie = analysis.measure_of(aie), aie.dropna("role", how="all", subset=["aie"])
    is_subject = aie.role.values == "subject_last"
    chosen = {"subject": np.flatnonzero(is_subject).squeeze(), "others": np.flatnonzero(~is_subject)}
    return {
        name: peak_rows(aie.isel(role=roles), f"AIE ({measure.unit})", measure.scale)
        for name, roles in chosen.items()
        if roles.size
    }


def _other_blocks_section(restoration: xr.Dataset, gallery: Gallery) -> dict[str, Any]:
    name, aie = restoration.model.item(), analysis.aie(restoration)
    figure = gallery.add(f"restoration-{name}", figures.restoration_maps(aie))
    return {"model": name, "figure": figure, "peaks": _restoration_peaks(aie)}


def _heads_sections(experiment: str, dataset: xr.Dataset, gallery: Gallery) -> list[dict[str, Any]]:
    effects = analysis.head_effects(dataset)
    drawn = zip(effects.model.values, gallery.add_each(experiment, attention.head_map, effects), strict=True)
    return [
        {"experiment": experiment, "model": model, "figure": figure, "rows": head_rows(effects.sel(model=model))}
        for model, figure in drawn
    ]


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
    return {
        "figure": figure,
        "rows": table,
        "scores": list(zip(*table, strict=True)),
        "requests": requests,
        "count": len(tried),
    }


def _knockout_section(knockout: xr.Dataset, gallery: Gallery, corpus: Any, k: int, threshold: float) -> dict[str, Any]:
    try:
        by_fact = analysis.fact_rates(knockout, corpus, k, threshold)
    except (NoCorpusError, UnreachableError) as error:
        log.warning("The report has no objects rate. %s `report` adds it without running the model again.", error)
        return {"corpus": None, "problem": str(error)}
    rates = analysis.objects_rate(by_fact)
    covered = rates.isel(model=rates.n_subjects.values > 0)
    clean = [tables.with_interval(rate, math.nan, math.nan) for rate in rates.objects_rate_clean.values]
    return {
        **rates.attrs,
        "by_fact": by_fact,
        "rates": rates,
        "peaks": peak_rows(covered, "Objects rate (%)", lowest=True) if covered.sizes["model"] else [],
        "figures": gallery.add_all("objects-rate", figures.objects_rate_curves, comparison.objects_rate_grid, covered),
        "coverage": list(zip(rates.model.values, rates.n_subjects.values, rates.n_missing.values, clean, strict=True)),
    }


def _grouping(runs: list[RunInView]) -> str:
    """What a reader needs to know where groups of facts stand in the place of models."""
    grouped = [run.results for run in runs if "group" in run.results.coords]
    if not grouped:
        return ""
    left_out = grouped[0].attrs.get("left_out", "")
    models = ", ".join(dict.fromkeys(results.model_name.item() for results in grouped))
    return f"This page compares groups of facts in {models}: read “model” as “group”. {left_out}"


def _said(runs: list[RunInView], experiment: str, setting: str, model: str | None = None) -> dict[str, list[str]]:
    """One setting of an experiment in words, with the models that have it so."""
    groups: dict[str, list[str]] = {}
    for run in runs:
        if run.experiment == experiment and model in (None, run.model) and setting in run.settings:
            words = setting_value(setting, run.settings[setting], int(run.results.n_layers))
            groups.setdefault(words, []).append(run.model)
    return groups


def _report_options(knockout: dict[str, Any]) -> list[Option]:
    if not knockout.get("corpus"):
        return []
    chosen: dict[str, Any] = {"--corpus": (knockout["corpus"], None), "-k": (knockout["k"], K)}
    chosen["--threshold"] = (knockout["threshold"], THRESHOLD)
    return [(flag, str(value)) for flag, (value, default) in chosen.items() if value != default]
