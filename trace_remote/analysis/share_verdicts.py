"""What attention's and the MLPs' shares of the early effects say, in plain words."""

from __future__ import annotations

from collections import Counter

import xarray as xr

from trace_remote.analysis.early import effects_of
from trace_remote.analysis.inputs import Results
from trace_remote.analysis.recall import ALIKE_POINTS, FEWEST_FACTS, recall_shares, share_differences
from trace_remote.errors import TraceError

MODULE_NAMES = {"mlp": "the MLPs", "attn": "attention"}


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def experiments_finding(summary: xr.Dataset, finding: str) -> list[str]:
    return list(summary.experiment.values[((summary.finding == finding) & (summary.n_facts > 0)).values])


def _lack(summary: xr.Dataset) -> str:
    if not summary.n_facts.any():
        return "there are no measurements to go by, as when a corpus lacks the subjects or a window is too wide"
    return f"it takes at least {FEWEST_FACTS} facts to say" if summary.n_facts.max() < FEWEST_FACTS else ""


def _about_model(summary: xr.Dataset) -> str:
    name, verdict, unclear = summary.model.item(), summary.verdict.item(), experiments_finding(summary, "unclear")
    if verdict != "unclear":
        doubt = f" ({listed(unclear)} can't tell)" if unclear else ""
        evidence = listed(experiments_finding(summary, verdict))
        return f"{name}: after the first block, the larger share goes to {MODULE_NAMES[verdict]}, by {evidence}{doubt}."
    sides = [
        f"{listed(found)} for {words}"
        for side, words in MODULE_NAMES.items()
        if (found := experiments_finding(summary, side))
    ]
    if len(sides) == 2:
        reason = f"the experiments disagree, with {sides[0]} but {sides[1]}"
    elif sides:
        reason = f"there is only {sides[0]}, and {listed(unclear)} can't tell"
    else:
        reason = _lack(summary) or "no experiment tells attention from the MLPs"
    return f"{name} is unclear: {reason}."


def _about_pairs(pairs: xr.Dataset) -> str:
    counts, total = Counter(pairs.verdict.values), pairs.sizes["pair"]
    differing = pairs.isel(pair=pairs.verdict.isin(["more", "less"]).values)
    if count := differing.sizes["pair"]:
        widest = differing.isel(pair=int(abs(differing.difference).mean("experiment").argmax("pair")))
        more, less = [widest["first"].item(), widest["second"].item()][:: 1 if widest.verdict == "more" else -1]
        which = f" {count} of the {total} pairs differ. Most of all," if total > 1 else ""
        return f"These models' shares differ:{which} {more} leans more on attention than {less}."
    if counts["alike"] == total:
        return f"These models are alike in attention's share, to within {ALIKE_POINTS} points."
    findings = pairs.finding.transpose("pair", "experiment").values
    disputed = sum(len(set(found) - {"unclear"}) > 1 for found in findings)
    reason = _lack(pairs) or "the intervals are too wide"
    if disputed:
        reason = "the experiments disagree" + f" about {disputed} of the {total} pairs" * (total > 1)
    alike = f", though {counts['alike']} of the {total} pairs are alike" if counts["alike"] else ""
    return f"Whether these models' shares differ is unclear{alike}: {reason}."


def _with_models(effects: xr.DataArray) -> xr.DataArray:
    return effects if "model" in effects.dims else effects.expand_dims("model")


def share_verdicts(effects: xr.DataArray) -> list[str]:
    """Whether the models' shares are alike, if there are several; then a sentence on each model."""
    effects = _with_models(effects)
    if "choice" in effects.dims:
        raise TraceError(
            "These are varied effects: pass them to tr.analysis.robustness, or pick one with .sel(choice=...)."
        )
    shares = recall_shares(effects)
    answer = [_about_pairs(share_differences(effects))] if effects.sizes["model"] > 1 else []
    return [*answer, *(_about_model(shares.sel(model=model)) for model in shares.model.values)]


def _by_choice(subject: str, summary: xr.Dataset, findings: list[str]) -> str:
    groups: dict[str, list[str]] = {}
    for choice, finding in zip(summary.choice.values, findings, strict=True):
        groups.setdefault(finding if summary.n_facts.sel(choice=choice).any() else "not tested", []).append(choice)
    if len(groups) == 1:
        return f"{subject}: {next(iter(groups))} under every choice."
    return f"{subject}: {'; '.join(finding + ' (' + ', '.join(choices) + ')' for finding, choices in groups.items())}."


def robustness(varied: xr.DataArray | Results) -> list[str]:
    """Which module has the larger share of the early effects under each choice of method, in plain words.

    Args:
        varied: What `varied_effects` returns, or a store with runs of `tr.variations`.

    Returns:
        Sentences: one on the models together, if there are several, and then one on each model.

    Examples:
        >>> varied = tr.run(model, tr.variations(facts, tr.Noise(samples=1))[0], facts[:2])
        >>> "not tested" in tr.analysis.robustness(varied)[0]
        True
    """
    varied, sentences = _with_models(effects_of(varied, varied=True)), []
    if varied.sizes["model"] > 1:
        pairs = share_differences(varied)
        findings = [
            "some differ" if {"more", "less"} & set(found) else "alike" if set(found) == {"alike"} else "unclear"
            for found in pairs.verdict.transpose("choice", "pair").values
        ]
        sentences.append(_by_choice("The models together", pairs, findings))
    shares = recall_shares(varied)
    for model in shares.model.values:
        summary = shares.sel(model=model)
        findings = [
            f"more to {MODULE_NAMES[side]}" if side in MODULE_NAMES else side for side in summary.verdict.values
        ]
        sentences.append(_by_choice(model, summary, findings))
    return sentences
