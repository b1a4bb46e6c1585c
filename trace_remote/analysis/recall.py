"""Attention's and the MLP's shares of early recall at the last subject token, and how models differ in them."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.early import effects_of
from trace_remote.analysis.inputs import Results
from trace_remote.analysis.intervals import summarise_ratio, summarise_ratio_difference
from trace_remote.errors import TraceError

FEWEST_FACTS = 5
"""With fewer, a share has no interval."""
ENOUGH_SHARED = 20
"""With so many facts in common, two models are compared on those alone, however many others they have."""
ALIKE_POINTS = 20
SMALLEST_EFFECT = 1e-4
"""Mean effects that add up to less are taken as none: a hundredth of a point of probability."""


def _is_measured(effects: xr.DataArray) -> xr.DataArray:
    return (abs(effects) < np.inf).all("module")


def _parts(effects: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    """Each fact's top and bottom of attention's share in percent. A module whose mean is negative is moved up to 0."""
    effects = effects.astype(float).where(_is_measured(effects))
    means = effects.sum("prompt") / effects.count("prompt").clip(min=1)
    effects = (effects - means.clip(max=0)) * (means.clip(min=0).sum("module") >= SMALLEST_EFFECT)
    return 100 * effects.sel(module="attn", drop=True), effects.sum("module", skipna=False)


def _counted(summary: xr.Dataset, count: xr.DataArray) -> xr.Dataset:
    return summary.assign(summary[["low", "high"]].where(count >= FEWEST_FACTS)).assign(n_facts=count)


def _agreed(findings: np.ndarray, counts: np.ndarray) -> str:
    """What most of the experiments find, if none finds otherwise."""
    clear = [finding for finding in findings if finding != "unclear"]
    return clear[0] if len(set(clear)) == 1 and 2 * len(clear) > (counts > 0).sum() else "unclear"


def _with_verdict(summary: xr.Dataset, finding: xr.DataArray) -> xr.Dataset:
    dims = [["experiment"]] * 2
    verdict = xr.apply_ufunc(
        _agreed, finding, summary.n_facts, input_core_dims=dims, vectorize=True, output_dtypes=[object]
    )
    return summary.assign(finding=finding.astype(object), verdict=verdict)


def _by_relation(function: Any, effects: xr.DataArray) -> xr.Dataset:
    """The largest relation comes first."""
    names, counts = np.unique(effects.relation.values, return_counts=True)
    names = names[np.argsort(-counts, kind="stable")]
    parts = [function(effects.isel(prompt=effects.relation.values == name)) for name in names]
    return xr.concat(parts, xr.DataArray(names, dims="relation"), coords="minimal", compat="override")


def recall_shares(effects: xr.DataArray | Results, *, by_relation: bool = False) -> xr.Dataset:
    """Attention's and the MLP's shares of early recall, and which of the two does more.

    An experiment's `finding` is "mlp" or "attn" if the interval of attention's share lies on that side of 50, and
    otherwise "unclear". The `verdict` is the finding of most of the experiments. It is "unclear" if no finding has a
    majority, or if two experiments disagree.

    Args:
        effects: What `early_effects` or `varied_effects` returns, or a store to take the early effects from.
        by_relation: Give a result for each relation, the largest first.

    Returns:
        A dataset with `attn_share` in percent, its 95% interval `low` to `high`, `mlp_share`, `n_facts` and `finding`,
        by model and experiment; and `verdict` by model.

    Examples:
        >>> tr.analysis.recall_shares(store["severing"]).n_facts.item()
        6
    """
    effects = effects_of(effects)
    if by_relation:
        return _by_relation(recall_shares, effects)
    top, bottom = _parts(effects)
    shares = _counted(summarise_ratio(top, bottom, "attn_share", bounds=(0, 100)), bottom.count("prompt"))
    finding = xr.where(shares.high < 50, "mlp", xr.where(shares.low > 50, "attn", "unclear"))
    shares = _with_verdict(shares.assign(mlp_share=100 - shares.attn_share), finding)
    return shares.assign_attrs(measures=effects.attrs.get("measures", []))


def share_differences(effects: xr.DataArray | Results, *, by_relation: bool = False) -> xr.Dataset:
    """How each pair of models differs in attention's share.

    Two models are compared on the facts that both have, since different facts can themselves make a difference. That
    takes 20 shared facts; or at least 5, if they are half or more of one model's. Otherwise each keeps all its facts.

    An experiment's `finding` is "alike" if the 95% interval lies within 20 points of 0. Otherwise it is "more" or
    "less" if the interval excludes 0, and else "unclear".

    Args:
        effects: What `early_effects` or `varied_effects` returns, or a store to take the early effects from.
        by_relation: Give a result for each relation, the largest first.

    Returns:
        A dataset by `pair` and experiment. `difference` is attention's share in the model `first` less that in the
        model `second`. `low`, `high`, `n_facts`, `finding` and `verdict` are as in `recall_shares`. `paired` says
        whether only the shared facts were used. If not, `n_facts` is the smaller of the two models' counts.

    Examples:
        >>> effects = tr.analysis.early_effects(store["severing"])
        >>> twins = effects.isel(model=[0, 0]).assign_coords(model=["a", "b"])
        >>> tr.analysis.share_differences(twins).second.item()
        'b'
    """
    effects = effects_of(effects)
    if by_relation:
        return _by_relation(share_differences, effects)
    pairs = list(itertools.combinations(np.atleast_1d(effects.model), 2))
    if not pairs:
        raise TraceError("There is only one model here: study two or more to compare them.")
    first, second = (xr.DataArray(list(names), dims="pair") for names in zip(*pairs, strict=True))
    sides = [effects.sel(model=names).drop_vars("model") for names in (first, second)]
    in_first, in_second = map(_is_measured, sides)
    shared, fewer = in_first & in_second, np.minimum(in_first.sum("prompt"), in_second.sum("prompt"))
    paired = shared.sum("prompt") >= (fewer / 2).clip(FEWEST_FACTS, ENOUGH_SHARED).clip(max=fewer).clip(min=1)
    one, other = (_parts(side.where(shared | ~paired)) for side in sides)
    found = summarise_ratio_difference(one, other, "difference", bounds=(0, 100))
    found = _counted(found[["difference", "low", "high"]], np.minimum(found.n_first, found.n_second))
    finding = xr.where(found.low > 0, "more", xr.where(found.high < 0, "less", "unclear"))
    finding = xr.where((found.low > -ALIKE_POINTS) & (found.high < ALIKE_POINTS), "alike", finding)
    return _with_verdict(found, finding).assign(paired=paired).assign_coords(first=first, second=second)
