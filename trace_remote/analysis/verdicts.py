"""The comparison in plain words."""

from __future__ import annotations

from collections import Counter

import xarray as xr

from trace_remote.analysis.recall import ALIKE_POINTS, FEWEST_FACTS, recall_shares, share_differences

_THROUGH = {"mlp": "its MLPs", "attn": "attention"}


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _experiments(own: xr.Dataset, finding: str) -> list[str]:
    return list(own.experiment.values[((own.finding == finding) & (own.n_facts > 0)).values])


def _about_model(own: xr.Dataset) -> str:
    name, verdict, unclear = own.model.item(), own.verdict.item(), _experiments(own, "unclear")
    if verdict != "unclear":
        doubt = f" ({_listed(unclear)} can't tell)" if unclear else ""
        return (
            f"{name} recalls early mostly through {_THROUGH[verdict]}, by {_listed(_experiments(own, verdict))}{doubt}."
        )
    sides = [f"{_listed(found)} for {words}" for side, words in _THROUGH.items() if (found := _experiments(own, side))]
    if len(sides) == 2:
        reason = f"the experiments disagree, with {sides[0]} but {sides[1]}"
    elif sides:
        reason = f"there is only {sides[0]}, and {_listed(unclear)} can't tell"
    elif own.n_facts.max() < FEWEST_FACTS:
        reason = f"it takes at least {FEWEST_FACTS} facts to say"
    else:
        reason = "no experiment tells attention from the MLPs"
    return f"{name} is unclear: {reason}."


def _about_pairs(pairs: xr.Dataset) -> str:
    counts, total = Counter(pairs.verdict.values), pairs.sizes["pair"]
    differing = pairs.isel(pair=pairs.verdict.isin(["more", "less"]).values)
    if count := differing.sizes["pair"]:
        widest = differing.isel(pair=int(abs(differing.difference).mean("experiment").argmax("pair")))
        more, less = [widest["first"].item(), widest["second"].item()][:: 1 if widest.verdict == "more" else -1]
        which = f" {count} of the {total} pairs differ. Most of all," if total > 1 else ""
        return f"These models do not recall facts the same way:{which} {more} leans more on attention than {less}."
    if counts["alike"] == total:
        return f"These models recall facts in much the same way: attention's shares are within {ALIKE_POINTS} points."
    if not pairs.n_facts.any():
        return "Whether these models recall facts the same way is unclear: they were studied on different facts."
    alike = f", though {counts['alike']} of the {total} pairs are alike" if counts["alike"] else ""
    return f"Whether these models recall facts the same way is unclear{alike}: no pair differs in most experiments."


def verdicts(effects: xr.DataArray) -> list[str]:
    """From `early_effects`: a sentence on whether the models are alike, if there are several; then one on each."""
    shares = recall_shares(effects)
    answer = [_about_pairs(share_differences(effects))] if effects.sizes["model"] > 1 else []
    return answer + [_about_model(shares.sel(model=model)) for model in shares.model.values]


def robustness(varied: xr.DataArray) -> list[str]:
    """From `varied_effects`: for each model, a sentence on which choices its verdict survives."""
    shares, sentences = recall_shares(varied), []
    for model in shares.model.values:
        own = shares.sel(model=model)
        own = own.isel(choice=own.n_facts.any("experiment").values)
        groups = {side: list(own.choice.values[own.verdict.values == side]) for side in (*_THROUGH, "unclear")}
        words = {side: f"through {through}" for side, through in _THROUGH.items()} | {"unclear": "unclear"}
        found = {words[side]: choices for side, choices in groups.items() if choices}
        parts = [
            f"{side} under every choice" if len(found) == 1 else f"{side} ({', '.join(own)})"
            for side, own in found.items()
        ]
        sentences.append(f"{model}: {'; '.join(parts)}.")
    return sentences
