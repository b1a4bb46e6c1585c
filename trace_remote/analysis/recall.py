"""Attention's and the MLP's shares of early recall at the last subject token, and how models differ in them."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.early import effects_of
from trace_remote.analysis.inputs import Results
from trace_remote.analysis.intervals import TAILS, resampling_weights
from trace_remote.errors import TraceError

FEWEST_FACTS = 5
"""With fewer, a bootstrap interval means nothing."""
ALIKE_POINTS = 20
SMALLEST_EFFECT = 1e-4
"""Mean effects that add up to less are taken as none: a hundredth of a point of probability."""


def _shares(effects: np.ndarray) -> np.ndarray:
    """From (fact, module): attention's share of the mean effects, then that in each resample; NaN if none."""
    weights = np.vstack([np.ones(len(effects)), resampling_weights(len(effects))])
    sums = (weights @ effects).clip(min=0)
    sums[sums.sum(1) < SMALLEST_EFFECT * len(effects)] = 0
    with np.errstate(invalid="ignore"):
        return 100 * sums[:, 0] / sums.sum(1)


def _bounds(values: np.ndarray, widest: tuple[float, float], count: int) -> tuple[float, float, float, int]:
    """A resample with no effect to share out could have any share, so it counts against both ends."""
    ends = [np.quantile(np.nan_to_num(values[1:], nan=end), tail) for end, tail in zip(widest, TAILS, strict=True)]
    low, high = ends if count >= FEWEST_FACTS else (np.nan, np.nan)
    return values[0], low, high, count


def _share(effects: np.ndarray) -> tuple[float, float, float, int]:
    measured = effects[np.isfinite(effects).all(1)]
    return _bounds(_shares(measured), (0, 100), len(measured)) if len(measured) else (np.nan, np.nan, np.nan, 0)


def _difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float, int]:
    both = np.isfinite(first + second).all(1)
    if not both.any():
        return np.nan, np.nan, np.nan, 0
    return _bounds(_shares(first[both]) - _shares(second[both]), (-100, 100), int(both.sum()))


def _summary(function: Any, name: str, *effects: xr.DataArray) -> xr.Dataset:
    found = xr.apply_ufunc(
        function,
        *(array.sortby("prompt") for array in effects),
        input_core_dims=[["prompt", "module"]] * len(effects),
        output_core_dims=[[]] * 4,
        vectorize=True,
    )
    return xr.Dataset(dict(zip((name, "low", "high", "n_facts"), found, strict=True)))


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
    shares = _summary(_share, "attn_share", effects)
    finding = xr.where(shares.high < 50, "mlp", xr.where(shares.low > 50, "attn", "unclear"))
    shares = _with_verdict(shares.assign(mlp_share=100 - shares.attn_share), finding)
    return shares.assign_attrs(measures=effects.attrs.get("measures", []))


def share_differences(effects: xr.DataArray | Results, *, by_relation: bool = False) -> xr.Dataset:
    """How each pair of models differs in attention's share, on the facts that both have.

    An experiment's `finding` is "alike" if the 95% interval lies within 20 points of 0. Otherwise it is "more" or
    "less" if the interval excludes 0, and else "unclear".

    Args:
        effects: What `early_effects` or `varied_effects` returns, or a store to take the early effects from.
        by_relation: Give a result for each relation, the largest first.

    Returns:
        A dataset by `pair` and experiment. `difference` is attention's share in the model `first` less that in the
        model `second`. `low`, `high`, `n_facts`, `finding` and `verdict` are as in `recall_shares`.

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
    found = _summary(
        _difference, "difference", *(effects.sel(model=names).drop_vars("model") for names in (first, second))
    )
    finding = xr.where(found.low > 0, "more", xr.where(found.high < 0, "less", "unclear"))
    finding = xr.where((found.low > -ALIKE_POINTS) & (found.high < ALIKE_POINTS), "alike", finding)
    return _with_verdict(found, finding).assign_coords(first=first, second=second)
