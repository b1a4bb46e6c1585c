"""Effects, their averages by token role, and how concentrated they are in depth."""

from __future__ import annotations

from contextlib import suppress
from typing import cast

import numpy as np
import xarray as xr

from trace_remote.analysis.coverage import at_layer, by_model_with_coverage
from trace_remote.analysis.doubts import summarise_with_doubts
from trace_remote.analysis.inputs import CORRUPTED, Results, dataset_of, holds, require_dims
from trace_remote.analysis.intervals import by_fact, by_model, count_facts, effect_bounds
from trace_remote.analysis.measure import measure_of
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
    """Each fact's total, indirect and direct effects.

    Effects are in the unit of the score: probabilities by default, and otherwise nats.

    Args:
        restoration: A restoration's dataset, or a store that holds it.

    Returns:
        A dataset. `total` is the clean score less the corrupted one. `indirect`, by module, position and layer, is the
        restored score less the corrupted one; in the direction "noise", it is the clean score less the patched one.
        `direct`, where `p_held` was measured, is `p_held` less the corrupted score.

    Examples:
        >>> list(tr.analysis.effects(store))
        ['total', 'indirect']
    """
    restoration = dataset_of(restoration, "restoration")
    return measure_of(restoration).label(by_fact(_effects, restoration))


def _effects(restoration: xr.Dataset) -> xr.Dataset:
    measure = measure_of(restoration)
    corrupted = measure.read(restoration, "corrupted")
    found = {"total": measure.read(restoration, "clean") - corrupted, "indirect": measure.effect(restoration)}
    with suppress(KeyError):
        found["direct"] = measure.read(restoration, "held") - corrupted
    return xr.Dataset(found)


def weakly_corrupted(results: Results) -> xr.DataArray:
    """Which facts the corruption barely touches: it takes away less than a quarter of p(object).

    Such facts are kept in every average. Under the log-probability, the test uses the geometric mean over samples. A
    logit difference does not tell, and is refused.

    Args:
        results: A restoration's or a severing's dataset, or a store that holds one.

    Returns:
        True or False, by model and fact. A fact that could not be measured is False.

    Examples:
        >>> tr.analysis.weakly_corrupted(store).shape
        (1, 6)
    """
    results = dataset_of(results, "restoration", "severing", variables=CORRUPTED)
    measure = measure_of(results)
    if not measure.tells_weakness:
        raise TraceError(
            "A logit difference does not tell how much of p(object) the corruption takes away: compare score_clean "
            "with score_corrupted, or run with the default score."
        )

    def is_weak(facts: xr.Dataset) -> xr.DataArray:
        clean, corrupted = (measure.read(facts, run) for run in ("clean", "corrupted"))
        return corrupted > ((1 - WEAK_DROP) * clean if measure.score == "probability" else clean + np.log1p(-WEAK_DROP))

    return by_fact(is_weak, results).compute().fillna(False).astype(bool)


def role_effects(restoration: Results, *, effect: str = "indirect") -> xr.DataArray:
    """Each fact's effect, averaged over the tokens that have each role in `ROLES`.

    Args:
        restoration: A restoration's dataset, or a store that holds it.
        effect: "indirect", or "direct" for a restoration that has `p_held`.

    Returns:
        An array by model, fact, module, role and layer. It is NaN where a fact has no token in that role.

    Examples:
        >>> tr.analysis.role_effects(store).dims
        ('model', 'prompt', 'module', 'role', 'layer')
    """
    restoration = dataset_of(restoration, "restoration", dims=("position",))
    return measure_of(restoration).label(by_model(lambda results: _role_effects(results, effect), restoration))


def _role_effects(results: xr.Dataset, effect: str) -> xr.DataArray:
    """In blocks of facts of like length, so that one long prompt costs the others neither time nor memory."""
    lengths = (results.position < results.n_tokens).sum("position").values
    kinds = np.ceil(np.log2(lengths.clip(min=SHORT)))
    values_a_token = results.sizes.get("module", 1) * results.sizes.get("layer", 1)
    blocks = []
    order: list[int] = []
    for kind in np.unique(kinds):
        facts = np.flatnonzero(kinds == kind)
        cut = results.isel(position=slice(max(1, lengths[facts].max())))
        # Each block reads from all the run's files, so there should be few.
        count = -(-len(facts) * cut.sizes["position"] * values_a_token // VALUES_AT_ONCE)
        for block in np.array_split(facts, min(count, len(facts))):
            blocks.append(_block_effects(cut.isel(prompt=block), effect))
            order.extend(block)
    return xr.concat(blocks, "prompt", coords="minimal", compat="override").isel(prompt=np.argsort(order))


def _block_effects(results: xr.Dataset, effect: str) -> xr.DataArray:
    available = _effects(results).drop_vars("total")
    if effect not in available:
        raise TraceError(f"There is no {effect!r} effect here: ask for 'indirect', or restore with direct=True.")
    position, start, end, last = results.position, results.subject_start, results.subject_end, results.n_tokens - 1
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
    is_whole = present.sum("position") >= results.n_tokens
    means = means.where(is_whole | (means.role == "subject_last") | (present.sum("position") > 1))
    return means.drop_vars("metadata", errors="ignore").transpose(
        "prompt", "module", "role", ..., missing_dims="ignore"
    )


def aie(restoration: Results, *, effect: str = "indirect") -> xr.Dataset:
    """The average indirect effect (AIE): the mean over facts of `role_effects`.

    Effects are in the unit of the score: probabilities by default, and otherwise nats.

    Args:
        restoration: A restoration's dataset, or a store that holds it.
        effect: "indirect", or "direct" for a restoration that has `p_held`.

    Returns:
        A dataset with `aie` and its 95% interval `low` to `high`, by model, module, token role and layer. `n_facts`
        counts the facts that have a value for each role. `without_largest` is the AIE without the one fact that adds
        most to it. A cell restores a `window` of layers, from the coordinate `first_layer` to `last_layer`.

    Examples:
        >>> tr.analysis.aie(store).aie.sel(module="mlp", role="subject_last").shape
        (1, 6)
    """
    restoration = dataset_of(restoration, "restoration", dims=("position",))

    def average(results: xr.Dataset) -> xr.Dataset:
        values = _role_effects(results, effect)
        bounds = effect_bounds(measure_of(results).score)
        return summarise_with_doubts(values, "aie", bounds).assign(n_facts=count_facts(values, "role"))

    return measure_of(restoration).label(by_model_with_coverage(average, restoration, "window"))


def gini(restoration: Results | xr.DataArray) -> xr.Dataset:
    """How unevenly each module's AIE at the last subject token is spread over the layers.

    The Gini coefficient is 0 for an even spread, and near 1 if one layer has it all. It comes in two scalings. "minmax"
    first stretches the profile to [0, 1], as the paper's code does, and so scores even a nearly flat profile high.
    "positive" only clips negative values.

    Args:
        restoration: A restoration's dataset, a store that holds it, or its `aie`; or any array with a `layer`
            dimension.

    Returns:
        A dataset with `gini` by model, module and `scaling`, and `peak_layer`, where the AIE is largest. From a
        restoration, it also has `n_facts`, and the `window` of that peak, from `first_layer` to `last_layer`.

    Examples:
        >>> import xarray as xr
        >>> tr.analysis.gini(xr.DataArray([1, 1, 1, 1.01], dims="layer")).gini.round(3).values
        array([0.75 , 0.002])
    """
    if isinstance(restoration, xr.DataArray):
        if "layer" not in restoration.dims:
            raise TraceError(
                "This needs a profile over layers: pass a restoration, or an array with a layer dimension."
            )
        profile, counts = restoration.compute(), {}
    else:
        averages = cast(xr.Dataset, restoration) if holds(restoration, "aie", "role") else aie(restoration)
        require_dims(averages, "layer", "role")
        if "subject_last" not in averages.role:
            raise TraceError("This needs the role subject_last: keep it in the selection.")
        at_subject = averages.sel(role="subject_last", drop=True)
        profile, counts = at_subject.aie, {name: at_subject[name] for name in ("n_facts",) if name in at_subject}
    minmax, positive = xr.apply_ufunc(
        _concentration, profile, input_core_dims=[["layer"]], output_core_dims=[[], []], vectorize=True
    )
    scores = xr.concat([minmax, positive], "scaling").assign_coords(scaling=["minmax", "positive"])
    peak = peak_layer(profile)
    ends = {name: at_layer(profile[name], peak) for name in ("first_layer", "last_layer") if name in profile.coords}
    return xr.Dataset({"gini": scores.transpose(..., "scaling"), "peak_layer": peak, **counts}, ends)


def peak_layer(profile: xr.DataArray) -> xr.DataArray:
    """Where each profile is highest: the middle one of layers that tie, and NaN if it has no value."""

    def middle(values: np.ndarray, layers: np.ndarray) -> float:
        tied = layers[_is_highest(values)]
        return float(tied[(len(tied) - 1) // 2]) if len(tied) else np.nan

    return xr.apply_ufunc(middle, profile, profile.layer, input_core_dims=[["layer"]] * 2, vectorize=True)


def _is_highest(profile: np.ndarray) -> np.ndarray:
    """Windows that cover the same layers tie, up to float32 rounding."""
    values = profile[~np.isnan(profile)].astype(float)
    return profile >= values.max(initial=-np.inf) - 1e-6 * abs(values).max(initial=0)


def _concentration(profile: np.ndarray) -> tuple[float, float]:
    profile = profile[~np.isnan(profile)].astype(float)
    if not len(profile):
        return np.nan, np.nan
    stretched = np.zeros_like(profile) if _is_highest(profile).all() else profile - profile.min()

    def score(a: np.ndarray) -> float:
        return float(abs(a[:, None] - a).sum() / (2 * len(a) * a.sum())) if a.any() else 0.0

    return score(stretched), score(profile.clip(min=0))
