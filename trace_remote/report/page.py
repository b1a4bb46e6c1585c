"""One HTML page that holds every figure, with the settings and facts behind them."""

from __future__ import annotations

import base64
import json
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import xarray as xr
from filelock import FileLock
from matplotlib.figure import Figure

from trace_remote import analysis
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.objects import NoCorpusError
from trace_remote.analysis.restoration import WEAK_DROP
from trace_remote.errors import TraceError, UnreachableError
from trace_remote.report import attention, figures, tables

log = logging.getLogger(__name__)

MOST_LISTED = 500
MOST_EDITS = 100


def write(
    results: Mapping[str, xr.Dataset],
    folder: str | os.PathLike,
    corpus: Any = None,
    k: int = 50,
    threshold: float = 0.7,
) -> Path:
    """Write `index.html`, which stands alone, and each figure as PNG and PDF. Returns the page's path.

    `results` is a store, or a dict with datasets by their experiments' names. The other
    arguments are those of `analysis.objects_rate`.
    """
    # With only some facts in view, an experiment may have none.
    datasets = {name: dataset for name in results if (dataset := results.get(name)) is not None}
    if not datasets.keys() - {"selection"} and set(results) - {"selection"}:
        raise TraceError("None of the chosen facts is in the store: choose others.")
    if any("model" not in dataset.dims for dataset in datasets.values()):
        raise TraceError("The report needs the model dimension: select with a list, as in .sel(model=[name]).")
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # shards that end together each write it
            content = _sections(datasets, _Gallery(folder), corpus, k, threshold)
            environment = jinja2.Environment(loader=jinja2.PackageLoader("trace_remote.report", ""), autoescape=True)
            page = folder / "index.html"
            page.write_text(environment.get_template("page.html.jinja").render(content), encoding="utf-8")
    except OSError as error:
        raise TraceError(f"Can't write the report in {folder} ({error.strerror}): name another folder.") from error
    return page


class _Gallery:
    """Saves figures, and describes them for the page."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: set[str] = set()

    def add(self, name: str, figure: Figure) -> dict[str, str]:
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", name)[:120]
        while name.lower() in self.names:
            name += "_"
        self.names.add(name.lower())
        png = self.folder / f"{name}.png"
        figure.savefig(png, dpi=130)
        figure.savefig(self.folder / f"{name}.pdf")
        return {"name": name, "title": figure.get_suptitle(), "png": base64.b64encode(png.read_bytes()).decode()}

    def add_each(self, kind: str, draw: Callable[[xr.Dataset], Figure], result: xr.Dataset) -> list[dict[str, str]]:
        return [self.add(f"{kind}-{model}", draw(result.sel(model=model))) for model in result.model.values]


def _sections(
    datasets: dict[str, xr.Dataset], gallery: _Gallery, corpus: Any, k: int, threshold: float
) -> dict[str, Any]:
    content: dict[str, Any] = {"models": _describe_models(datasets), "weak_percent": round(100 * WEAK_DROP)}
    if "restoration" in datasets:
        aie = analysis.aie(datasets["restoration"])
        content["restoration"] = gallery.add_each("restoration", figures.restoration_maps, aie)
        content["gini"] = gallery.add("gini", figures.gini_bars(analysis.gini(aie)))
    if "severing" in datasets:
        severing = datasets["severing"]
        content["severing"] = gallery.add_each("severing", figures.severing_bars, analysis.severed_aie(severing))
        if "restoration" in datasets and (both := [model for model in severing.model.values if model in aie.model]):
            rates = analysis.drop_rate(aie, severing.sel(model=both))
            content["drop_rates"] = figures.drop_rate_rows(rates)
            content["drop_figure"] = gallery.add("drop-rate", figures.drop_rate_table(rates))
    if "knockout" in datasets:
        content["knockout"] = _knockout_section(datasets["knockout"], gallery, corpus, k, threshold)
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


def _edits_section(evaluation: xr.Dataset, gallery: _Gallery, corpus: Any) -> dict[str, Any]:
    try:
        scores = analysis.edit_scores(evaluation, corpus)
    except UnreachableError as error:
        log.warning("The report has no RS. %s", error)
        scores = analysis.edit_scores(evaluation)
    # Failures first: they are what a reader looks for.
    order = np.argsort((evaluation.failed.fillna("") == "").all("model").values, kind="stable")
    shown = evaluation.isel(prompt=order[:MOST_EDITS], generation=0).compute()
    requests = []
    for label in shown.prompt.values:
        own = shown.sel(prompt=label)
        own = own.isel(model=own.n_tokens.notnull().values)
        rows = zip(*(own[name].values for name in ("model", "greedy", "failed", "generated")), strict=True)
        title = f"{own.text.item()} {own.old.values[0]} → {own.object.item()}"
        requests.append((title, any(own.failed.values), [["Model", "Greedy", "Failed", "Generated"], *rows]))
    figure = gallery.add("edits", figures.edit_score_bars(scores))
    return {"figure": figure, "scores": list(zip(*tables.edit_score_rows(scores), strict=True)), "requests": requests}


def _knockout_section(knockout: xr.Dataset, gallery: _Gallery, corpus: Any, k: int, threshold: float) -> dict[str, Any]:
    try:
        rates = analysis.objects_rate(knockout, corpus, k, threshold)
    except (NoCorpusError, UnreachableError) as error:
        log.warning("The report has no objects rate. %s `report` adds it without running the model again.", error)
        return {"corpus": None, "problem": str(error)}
    covered = rates.isel(model=rates.n_subjects.values > 0)
    return {
        **rates.attrs,
        "figures": gallery.add_each("objects-rate", figures.objects_rate_curves, covered),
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
