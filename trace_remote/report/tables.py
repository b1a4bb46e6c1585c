"""Results as rows of text, header first, for the page and the terminal."""

from __future__ import annotations

import math

import xarray as xr

from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.edits import BY_KIND
from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import each_model
from trace_remote.errors import TraceError
from trace_remote.layer_names import layers_named
from trace_remote.report import inputs
from trace_remote.report.marks import counted
from trace_remote.term_names import NAMES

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
    "NS_plus": "NS+",
    "NM_plus": "NM+",
    "NKL": "NKL (nats × 100)",
    "NKL_plus": "NKL+ (nats × 100)",
    "accuracy": "Right tokens",
    "accuracy_paraphrase": "Right tokens, paraphrases",
    "accuracy_neighbour": "Right tokens, neighbours",
    "agreement": "Neighbours' tokens as before",
    "free": "Free generation",
    "free_paraphrase": "Free, paraphrases",
    "multi_hop": "Multi-hop cases",
    "portability": "Portability",
}


def drop_rate_rows(rates: Results) -> list[list[str]]:
    """`analysis.drop_rate` as text, its header first."""
    rates = inputs.DROP_RATE.of_all(rates)
    if rates.sizes["severed"] < 2:
        raise TraceError("This shows both ways of severing: keep both in the selection.")
    rows = [["Model", "Severed", "Peak", "Its window", "Drop, all layers (%)", "Drop, peak alone (%)"]]
    counts = ["n_facts"] if "n_facts" in rates else []
    rows[0] += ["Facts"] * len(counts)
    for model in rates.model.values:
        for module in rates.module.values:
            shown = rates.sel(model=model, module=module)
            cells = [shown.sel(severed=severed) for severed in shown.severed.values]
            drops = [with_interval(cell.drop_rate, cell.low, cell.high) for cell in cells]
            peak = layers_named(shown.peak_layer, shown.peak_layer), layers_named(shown.first_layer, shown.last_layer)
            rows.append([str(model), NAMES[module], *peak, *drops, *(f"{float(shown[n]):.0f}" for n in counts)])
    return rows


def edit_score_rows(scores: Results) -> list[list[str]]:
    """The scores of edits as a table, with their 95% intervals in brackets.

    Args:
        scores: What `analysis.edit_scores` returns, or an evaluation or a store to take it from.

    Returns:
        Rows of text: a header, and then a row for each model.

    Examples:
        >>> unedited = tr.evaluate(model, tr.read_edits("builtin")[:2], generate=False)
        >>> tr.report.edit_score_rows(unedited)[1][0]
        'distilbert/distilgpt2'
    """
    scores = inputs.EDIT_SCORES.of_all(scores)
    titles = {name: title for name, title in SCORE_NAMES.items() if name in scores and scores[name].notnull().any()}
    kinds = [name for name in map(str, scores) if name.startswith(BY_KIND) and f"{name}_n" in scores]
    titles |= {name: f"Portability, {name.removeprefix(BY_KIND).replace('_', ' ')}" for name in kinds}
    counts = {"Requests": "n_requests", "Refused": "n_refused"}
    counts |= {"Overflowed": "n_overflowed"} if scores.n_overflowed.any() else {}
    rows = [["Model", *titles.values(), *counts]]
    for model in scores.model.values:
        shown = scores.sel(model=model)
        cells = [
            with_interval(shown[name], shown[f"{name}_low"], shown[f"{name}_high"])
            + (f" of {count}" if 0 < (count := int(shown[f"{name}_n"])) < shown.n_requests else "")
            for name in titles
        ]
        rows.append([str(model), *cells, *(str(int(shown[name])) for name in counts.values())])
    return rows


def consistency_rows(scores: Results) -> list[list[str]]:
    """The consistency of models' answers as a table.

    Args:
        scores: What `analysis.consistency_scores` returns, or the results of `tr.consistency` to take it from.

    Returns:
        Rows of text: a header, and then a row for each model.

    Examples:
        >>> worded = tr.Fact("{} was developed by", "Windows XP", "Microsoft", paraphrases=["{} is a product of"])
        >>> tr.report.consistency_rows(tr.consistency(model, worded))[0][:2]
        ['Model', 'Pairs that agree (%)']
    """
    scores = inputs.CONSISTENCY.of_all(scores)
    rows = [["Model", "Pairs that agree (%)", "Facts with one answer (%)", "Answers that are right (%)", "Facts"]]
    for model in scores.model.values:
        shown = scores.sel(model=model)
        shares = [with_interval(shown[name], math.nan, math.nan) for name in ("unanimous", "accuracy")]
        rows.append(
            [str(model), with_interval(shown.consistency, shown.low, shown.high), *shares, str(int(shown.n_facts))]
        )
    return rows


def subject_token_rows(lens: Results, *, facts: int = 4, ranks: int = 5) -> list[list[str]]:
    """The top tokens of the last subject token's state after each layer, as a table.

    Args:
        lens: One model's results of `tr.lens`, or a store that holds them.
        facts: How many facts to show, from the first on. Each is a column.
        ranks: How many top tokens to show in each cell.

    Returns:
        Rows of text: a header with the subjects, and then a row for each layer.

    Examples:
        >>> len(tr.report.subject_token_rows(store))
        7
    """
    lens = next(each_model(inputs.one_model(dataset_of(lens, "lens", dims=("layer", "rank")))))
    lens = lens.isel(prompt=slice(facts), layer=slice(int(lens.n_layers)), rank=slice(ranks))
    rows = [[f"{lens.model.item()}: layer", *lens.subject.values]]
    for layer, tokens in enumerate(lens.subject_tokens.transpose("layer", "prompt", "rank").values):
        rows.append([str(layer), *(" · ".join(repr(token.strip() or token)[1:-1] for token in top) for top in tokens)])
    return rows


FINDINGS = {"mlp": "MLPs", "attn": "attention", "more": "more attention", "less": "less attention"}


def finding_rows(summary: xr.Dataset, variable: str, *labels: str) -> list[list[str]]:
    """`analysis.recall_shares` or `share_differences`, with a column for each label and experiment.

    Each number has its own count, since a knockout lacks the facts whose subjects the corpus does not mention.
    """
    table = summary.to_dataframe().reset_index()
    rows = [[*map(str.capitalize, (*labels, *summary.experiment.values)), "Verdict"]]
    for names, group in table.groupby(list(labels), sort=False):
        if group.n_facts.max():
            numbers = zip(group[variable], group.low, group.high, group.n_facts, strict=True)
            cells = [f"{with_interval(mean, low, high, 0)}, on {counted(count)}" for mean, low, high, count in numbers]
            verdict = group.verdict.iloc[0]
            rows.append([*map(str, names), *cells, FINDINGS.get(verdict, verdict)])
    return rows
