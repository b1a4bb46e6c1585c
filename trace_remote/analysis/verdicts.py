"""A study's answer, in plain words."""

from __future__ import annotations

from collections.abc import Mapping

import xarray as xr

from trace_remote.analysis.account import AFTER_FIRST, Account
from trace_remote.analysis.blocks import set_apart, without_verdict
from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.cautions import cautions, unusual_measures
from trace_remote.analysis.controls import ENOUGH_FACTS, VARIED, control_differences, control_effects, varied_controls
from trace_remote.analysis.early import early_effects, effects_of
from trace_remote.analysis.inputs import Results, by_experiment, holds
from trace_remote.analysis.measure import measure_of
from trace_remote.analysis.peaks import peaks
from trace_remote.analysis.recall import ALIKE_POINTS, recall_shares
from trace_remote.analysis.share_verdicts import MODULE_NAMES, experiments_finding, listed, share_verdicts

NO_CONTROLS = (
    "These shares leave out the first block, and don't say how large any effect is. The controls tell both: run the "
    "study again to add them, and give tr.analysis.verdicts the whole store."
)
_PARTS = {
    "first block": "the first block",
    "later attention": "the early attention after the first block",
    "later MLPs": "the early MLPs after the first block",
}
_FIRST_BLOCK = {"clear": "the first block has a clear effect", "little": "the first block has little effect"}


def verdicts(effects: xr.DataArray | Results) -> list[str]:
    """Where each model recalls facts at the last subject token, in plain words.

    The verdict rests on the controls. It says how much of the total effect is the first block's, which module supplies
    the fact after it, how large the effects are and on how many facts. If the other experiments and the variations are
    there too, it says whether they agree. Without controls, it can only say which module has the larger share.

    Args:
        effects: A store, or a dict of datasets by experiment; or what `early_effects` returns.

    Returns:
        Short paragraphs: whether the models are alike, if there are several; each model's finding and its numbers; then
        any cautions. Brackets are 95% intervals.

    Examples:
        >>> tr.analysis.verdicts(store["controls"])[0]
        'distilbert/distilgpt2 is unclear: it takes at least 10 facts to say, and it has 6.'
    """
    is_result = not isinstance(effects, xr.DataArray) and (
        not isinstance(effects, xr.Dataset) or holds(effects, "n_tokens")
    )
    results, apart = set_apart(by_experiment(effects)) if is_result else ({}, [])
    if apart:
        has_others = bool(results.keys() & {"controls", "restoration", "severing", "knockout"})
        return [*(verdicts(results) if has_others else ()), *map(without_verdict, apart)]
    if (controls := results.get("controls")) is None:
        early = effects_of(effects)
        measures = (f"{measure}." for measure in early.attrs.get("measures", ()))
        return [*share_verdicts(early), NO_CONTROLS, *measures, *early.attrs.get("cautions", ())]

    others = {name: run for name in ("restoration", "severing", "knockout") if (run := results.get(name)) is not None}
    shares = _by_name(recall_shares(early_effects(others))) if others.keys() - {"knockout"} else {}
    varied = {choice: _accounts(run) for choice, run in varied_controls(results).items()}
    accounts, windows = _accounts(controls), _strongest_windows(others.get("restoration"), controls)
    sentences = [_about_pairs(control_differences(controls), _noun(controls))] if len(accounts) > 1 else []
    for name, account in accounts.items():
        agreement, dissent = _agreement(account, shares.get(name))
        survival, doubt = _survival(account, {choice: own[name] for choice, own in varied.items() if name in own})
        details = [*account.details(), *filter(None, [agreement, survival])]
        sentences.append(account.headline() + account.overlooked(windows.get(name)) + dissent + doubt)
        sentences += [" ".join(details)] if len(accounts) > 1 else details
    sentences += [
        f"{name} has no controls: run its study again to add them." for name in shares if name not in accounts
    ]
    datasets = {"controls": controls, **others}
    return [*sentences, *(f"{measure}." for measure in unusual_measures(datasets)), *cautions(datasets)]


def _by_name(summary: xr.Dataset) -> dict[str, xr.Dataset]:
    summary = summary if "model" in summary.dims else summary.expand_dims("model")
    return {name: summary.sel(model=name) for name in summary.model.values}


def _accounts(controls: xr.Dataset) -> dict[str, Account]:
    return {name: Account(summary) for name, summary in _by_name(control_effects(controls)).items()}


def _strongest_windows(restoration: xr.Dataset | None, controls: xr.Dataset) -> dict[str, xr.Dataset]:
    if restoration is None or measure_of(restoration) != measure_of(controls):
        return {}
    return _by_name(peaks(restoration, without_layer_0=True).sel(role="subject_last"))


def _noun(controls: xr.Dataset) -> str:
    return "groups" if "group" in controls.coords else "models"


def _agreement(account: Account, shares: xr.Dataset | None) -> tuple[str, str]:
    """What the other experiments say to a finding; and a warning for its headline, if one says otherwise."""
    if shares is None or account.supplier not in MODULE_NAMES:
        return "", ""
    (other,) = MODULE_NAMES.keys() - {account.supplier}
    parts = {
        account.supplier: f"the larger share there goes to {MODULE_NAMES[account.supplier]} by {{}}",
        other: f"it goes to {MODULE_NAMES[other]} by {{}}",
        "unclear": "{} can't tell",
    }
    found = {finding: names for finding in parts if (names := experiments_finding(shares, finding))}
    if not found:
        return "", ""
    told = "; ".join(parts[finding].format(listed(names)) for finding, names in found.items())
    dissent = (
        f" But by {listed(found[other])}, the larger share goes to {MODULE_NAMES[other]}." if other in found else ""
    )
    return f"In the other experiments, {told}.", dissent


def _survival(account: Account, varied: Mapping[str, Account]) -> tuple[str, str]:
    """What the variations do to a finding; and a warning for its headline, if one overturns it."""
    if not varied or account.obstacle:
        return "", ""
    overturned, outcomes = {}, {"holds": [], "becomes unclear": [], "was not tested": []}  # type: ignore[var-annotated]
    for choice in VARIED:
        if choice not in varied or varied[choice].count < ENOUGH_FACTS:
            outcomes["was not tested"].append(choice)
            continue
        own = varied[choice]
        findings = ((account.first_block, own.first_block, _FIRST_BLOCK), (account.supplier, own.supplier, AFTER_FIRST))
        changed = [(now, words) for before, now, words in findings if now != before]
        if clear := [
            ("after the first block, " * (words is AFTER_FIRST)) + words[now]
            for now, words in changed
            if now != "unclear"
        ]:
            overturned[choice] = listed(clear)
        else:
            outcomes["becomes unclear" if changed else "holds"].append(choice)
    if len(outcomes["was not tested"]) == len(VARIED):
        return f"The other choices of method have fewer than {ENOUGH_FACTS} facts, so they test nothing yet.", ""
    parts = [f"{outcome} with {listed(choices)}" for outcome, choices in outcomes.items() if choices]
    sentences = [f"With {choice}, {finding}." for choice, finding in overturned.items()]
    sentences += [
        f"{'Otherwise the' if overturned else 'No other choice overturns this. The'} verdict {'; it '.join(parts)}."
    ] * bool(parts)
    return " ".join(sentences), f" That changes with {listed(list(overturned))}." if overturned else ""


def _about_pairs(pairs: xr.Dataset, noun: str) -> str:
    differs, total = pairs.finding.isin(["more", "less"]), pairs.sizes["pair"]
    if count := int(differs.any("part").sum()):
        widest = pairs.isel(abs(pairs.difference).where(differs).argmax(...))
        sign = 1 if widest.finding == "more" else -1
        more, less = [widest["first"].item(), widest["second"].item()][::sign]
        low, high = sorted([sign * widest.low, sign * widest.high])
        amount = with_interval(sign * widest.difference, low, high, digits=0)
        which = f"{count} of the {total} pairs differ. Most of all, " if total > 1 else ""
        facts = f"on {int(widest.n_facts)} shared facts" if widest.paired else "each on its own facts"
        return (
            f"These {noun} do not recall facts the same way: {which}the percentage of the total effect that lies in "
            f"{_PARTS[widest.part.item()]} is {amount} points higher in {more} than in {less}, {facts}."
        )
    alike = int((pairs.finding == "alike").all("part").sum())
    if alike == total:
        return (
            f"These {noun} recall facts in much the same way: the parts of the total effect that lie in the first "
            f"block, and in the early attention and MLPs after it, are each within {ALIKE_POINTS} points."
        )
    reason = f"it takes at least {ENOUGH_FACTS} facts in each" if pairs.n_facts.max() < ENOUGH_FACTS else ""
    some = f", though {alike} of the {total} pairs are alike" if alike else ""
    return f"Whether these {noun} recall facts the same way is unclear{some}: {reason or 'the intervals are too wide'}."
