"""Results as rows of text, header first, for the page and the terminal."""

from __future__ import annotations

import itertools
import math
from typing import SupportsFloat

import xarray as xr

from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import each_model
from trace_remote.errors import TraceError
from trace_remote.report import inputs

NAMES = {"hidden": "Hidden state", "attn": "Attention", "mlp": "MLP"}
SCORE_NAMES = {
    "S": "S, overall",
    "ES": "ES, efficacy",
    "PS": "PS, generalisation",
    "NS": "NS, specificity",
    "EM": "EM",
    "PM": "PM",
    "NM": "NM",
    "exact": "Exact match",
    "exact_paraphrase": "Exact, paraphrases",
    "GE": "GE, fluency",
    "RS": "RS, consistency",
}


def with_interval(value: SupportsFloat, low: SupportsFloat, high: SupportsFloat, digits: int = 1) -> str:
    if math.isnan(float(value)):
        return "n/a"
    bounds = "" if math.isnan(float(low)) else f"  [{float(low):z.{digits}f}, {float(high):z.{digits}f}]"
    return f"{float(value):z.{digits}f}{bounds}"


def drop_rate_rows(rates: Results) -> list[list[str]]:
    """`analysis.drop_rate` as text, its header first."""
    rates = inputs.DROP_RATE.of_all(rates)
    if rates.sizes["severed"] < 2:
        raise TraceError("This shows both ways of severing: keep both in the selection.")
    rows = [["Model", "Severed", "Peak layer", "Drop, all layers (%)", "Drop, peak layer alone (%)"]]
    for model in rates.model.values:
        for module in rates.module.values:
            own = rates.sel(model=model, module=module)
            cells = [own.sel(severed=severed) for severed in own.severed.values]
            drops = [with_interval(cell.drop_rate, cell.low, cell.high) for cell in cells]
            rows.append([str(model), NAMES[module], f"{float(own.peak_layer):.0f}", *drops])
    return rows


def edit_score_rows(scores: Results) -> list[list[str]]:
    """`analysis.edit_scores`, a row for each model."""
    scores = inputs.EDIT_SCORES.of_all(scores)
    names = [name for name in SCORE_NAMES if scores[name].notnull().any()]
    counts = {"Requests": "n_requests", "Refused": "n_refused"}
    counts |= {"Overflowed": "n_overflowed"} if scores.n_overflowed.any() else {}
    rows = [["Model", *(SCORE_NAMES[name] for name in names), *counts]]
    for model in scores.model.values:
        own = scores.sel(model=model)
        cells = [
            with_interval(own[name], own[f"{name}_low"], own[f"{name}_high"])
            + (f" of {count}" if 0 < (count := int(own[f"{name}_n"])) < own.n_requests else "")
            for name in names
        ]
        rows.append([str(model), *cells, *(str(int(own[name])) for name in counts.values())])
    return rows


def consistency_rows(scores: Results) -> list[list[str]]:
    """`analysis.consistency_scores`, a row for each model."""
    scores = inputs.CONSISTENCY.of_all(scores)
    rows = [["Model", "Pairs that agree (%)", "Facts with one answer (%)", "Answers that are right (%)", "Facts"]]
    for model in scores.model.values:
        own = scores.sel(model=model)
        shares = [f"{float(own[name]):.1f}" for name in ("unanimous", "accuracy")]
        rows.append([str(model), with_interval(own.consistency, own.low, own.high), *shares, str(int(own.n_facts))])
    return rows


def subject_token_rows(own: Results, *, facts: int = 4, ranks: int = 5) -> list[list[str]]:
    """One model's `lens` on its first facts, a row for each layer."""
    own = next(each_model(inputs.one_model(dataset_of(own, "lens", dims=("layer", "rank")))))
    own = own.isel(prompt=slice(facts), layer=slice(int(own.n_layers)), rank=slice(ranks))
    rows = [[f"{own.model.item()}: layer", *own.subject.values]]
    for layer, tokens in enumerate(own.subject_tokens.transpose("layer", "prompt", "rank").values):
        rows.append([str(layer), *(" · ".join(repr(token.strip() or token)[1:-1] for token in top) for top in tokens)])
    return rows


FINDINGS = {"mlp": "MLPs", "attn": "attention", "more": "more attention", "less": "less attention"}


def finding_rows(summary: xr.Dataset, variable: str, *labels: str) -> list[list[str]]:
    """`analysis.recall_shares` or `share_differences`, with a column for each label and experiment."""
    table = summary.to_dataframe().reset_index()
    rows = [[*map(str.capitalize, (*labels, *summary.experiment.values)), "Verdict", "Facts"]]
    for names, own in table.groupby(list(labels), sort=False):
        if own.n_facts.max():
            cells = map(with_interval, own[variable], own.low, own.high, itertools.repeat(0))
            verdict = own.verdict.iloc[0]
            counts = dict.fromkeys(map(str, (own.n_facts[own.n_facts > 0].min(), own.n_facts.max())))
            rows.append([*map(str, names), *cells, FINDINGS.get(verdict, verdict), " to ".join(counts)])
    return rows
