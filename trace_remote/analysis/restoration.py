"""Effects, their averages by token role, and how concentrated they are in depth."""

from __future__ import annotations

from typing import cast

import numpy as np
import xarray as xr

from trace_remote.analysis.inputs import Results, dataset_of, holds, require_dims
from trace_remote.analysis.intervals import by_fact, by_model, summarise
from trace_remote.errors import TraceError

ROLES = (
    "before_subject",
    "subject_first",
    "subject_middle",
    "subject_last",
    "first_subsequent",
    "further",
    "last",
)
VALUES_AT_ONCE = 2**24
SHORT = 32
"""Prompts of up to this many tokens are padded together."""
WEAK_DROP = 0.25
"""Corruption is weak if it takes away less than this share of p(object)."""


def effects(restoration: Results) -> xr.Dataset:
    """Each fact's `total` and `indirect` effects, and its `direct` ones if `p_held` was measured."""
    return by_fact(_effects, dataset_of(restoration, "restoration"))


def _effects(restoration: xr.Dataset) -> xr.Dataset:
    measured = {"total": "p_clean", "indirect": "p_restored", "direct": "p_held"}
    return xr.Dataset(
        {name: restoration[p] - restoration.p_corrupted for name, p in measured.items() if p in restoration}
    )


def weakly_corrupted(results: Results) -> xr.DataArray:
    """For each fact of a restoration or severing, whether noise barely lowers p(object). Such facts are kept."""
    noisy = dataset_of(results, "restoration", "severing", variable="p_corrupted")
    weak = by_fact(lambda own: own.p_corrupted > (1 - WEAK_DROP) * own.p_clean, noisy).compute()
    return weak.fillna(False).astype(bool)


def role_effects(restoration: Results, *, effect: str = "indirect") -> xr.DataArray:
    """Each fact's effect, averaged over the tokens of each role; NaN where it has no such token."""
    restoration = dataset_of(restoration, "restoration", dims=("position",))
    return by_model(lambda own: _role_effects(own, effect), restoration)


def _role_effects(own: xr.Dataset, effect: str) -> xr.DataArray:
    """In blocks of facts of like length, so that one long prompt costs the others neither time nor memory."""
    lengths = (own.position < own.n_tokens).sum("position").values
    kinds = np.ceil(np.log2(lengths.clip(min=SHORT)))
    blocks = []
    order: list[int] = []
    for kind in np.unique(kinds):
        facts = np.flatnonzero(kinds == kind)
        cut = own.isel(position=slice(max(1, lengths[facts].max())))
        # Each block reads from all the run's files, so there should be few.
        count = -(-len(facts) * cut.p_restored.size // (own.sizes["prompt"] * VALUES_AT_ONCE))
        for block in np.array_split(facts, min(count, len(facts))):
            blocks.append(_block_effects(cut.isel(prompt=block), effect))
            order.extend(block)
    return xr.concat(blocks, "prompt", coords="minimal", compat="override").isel(prompt=np.argsort(order))


def _block_effects(own: xr.Dataset, effect: str) -> xr.DataArray:
    available = _effects(own).drop_vars("total")
    if effect not in available:
        raise TraceError(f"There is no {effect!r} effect here: ask for 'indirect', or restore with direct=True.")
    position, start, end, last = own.position, own.subject_start, own.subject_end, own.n_tokens - 1
    masks = [
        position < start,
        position == start,
        (start < position) & (position < end - 1),
        position == end - 1,
        (position == end) & (position <= last),
        (end < position) & (position < last),
        position == last,
    ]
    member = xr.concat([mask.reset_coords(drop=True) for mask in masks], "role").assign_coords(role=list(ROLES))
    values = available[effect].drop_vars("tokens").compute()
    present = values.notnull()
    counts = xr.dot(present.astype("float32"), member.astype("float32"), dim="position", optimize=True)
    means = xr.dot(values.fillna(0), member.astype("float32"), dim="position", optimize=True) / counts.where(counts > 0)
    # In a run of the last subject token alone, other roles would be averaged over the few facts where they coincide.
    is_whole = present.sum("position") >= own.n_tokens
    means = means.where(is_whole | (means.role == "subject_last") | (present.sum("position") > 1))
    return means.drop_vars("metadata", errors="ignore").transpose(
        "prompt", "module", "role", ..., missing_dims="ignore"
    )


def aie(restoration: Results, *, effect: str = "indirect") -> xr.Dataset:
    """The average effect by module, token role and layer: `aie`, its 95% interval `low` to `high`, and `n_facts`.

    >>> aie(restoration).aie.sel(module="mlp", role="subject_last")  # doctest: +SKIP
    """
    restoration = dataset_of(restoration, "restoration", dims=("position",))

    def average(own: xr.Dataset) -> xr.Dataset:
        values = _role_effects(own, effect)
        counts = values.count("prompt")
        return summarise(values, "aie").assign(n_facts=counts.max([dim for dim in counts.dims if dim != "role"]))

    return by_model(average, restoration)


def gini(restoration: Results | xr.DataArray) -> xr.Dataset:
    """How unevenly each module's AIE at the last subject token is spread over layers, and its `peak_layer`.

    `scaling="minmax"` first stretches the profile to [0, 1], as the paper's code does, and so scores even a nearly
    flat one high; `"positive"` only clips negative values. Any profile with a `layer` dimension may be passed.

    >>> gini(xr.DataArray([1, 1, 1, 1.01], dims="layer")).gini.round(3).values
    array([0.75 , 0.002])
    """
    if isinstance(restoration, xr.DataArray):
        if "layer" not in restoration.dims:
            raise TraceError(
                "This needs a profile over layers: pass a restoration, or an array with a layer dimension."
            )
        profile = restoration.compute()
    else:
        averages = cast(xr.Dataset, restoration) if holds(restoration, "aie", "role") else aie(restoration)
        require_dims(averages, "layer", "role")
        if "subject_last" not in averages.role:
            raise TraceError("This needs the role subject_last: keep it in the selection.")
        profile = averages.aie.sel(role="subject_last", drop=True)
    minmax, positive, peak = xr.apply_ufunc(
        _concentration,
        profile,
        profile.layer,
        input_core_dims=[["layer"]] * 2,
        output_core_dims=[[]] * 3,
        vectorize=True,
    )
    scores = xr.concat([minmax, positive], "scaling").assign_coords(scaling=["minmax", "positive"])
    return xr.Dataset({"gini": scores.transpose(..., "scaling"), "peak_layer": peak})


def _concentration(profile: np.ndarray, layers: np.ndarray) -> tuple[float, float, float]:
    layers, profile = layers[~np.isnan(profile)], profile[~np.isnan(profile)].astype(float)
    if not len(profile):
        return np.nan, np.nan, np.nan
    # Windows that cover the same layers tie, up to float32 rounding.
    tied = layers[profile >= profile.max() - 1e-6 * abs(profile).max()]
    stretched = np.zeros_like(profile) if len(tied) == len(profile) else profile - profile.min()

    def score(a: np.ndarray) -> float:
        return float(abs(a[:, None] - a).sum() / (2 * len(a) * a.sum())) if a.any() else 0.0

    return score(stretched), score(profile.clip(min=0)), float(tied[(len(tied) - 1) // 2])
