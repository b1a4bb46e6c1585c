"""How much of the total effect is the first block's, and which module supplies the fact after it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from functools import partial

import numpy as np
import xarray as xr

from trace_remote.analysis.copies import originals
from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import (
    by_model,
    effect_bounds,
    summarise,
    summarise_ratio,
    summarise_ratio_difference,
)
from trace_remote.analysis.measure import measure_of
from trace_remote.analysis.recall import ALIKE_POINTS, SMALLEST_EFFECT
from trace_remote.errors import TraceError

ENOUGH_FACTS = 10
"""With fewer, intervals cover too seldom to rest a finding on."""
MATTERS = 10
"""The percentage of the total effect below which an effect counts as little."""
PARTS = {
    "first block": {"restored": "both", "stage": "first", "pinned": "nothing"},
    "later attention": {"restored": "attn", "stage": "later", "pinned": "other"},
    "later MLPs": {"restored": "mlp", "stage": "later", "pinned": "other"},
}
VARIED = {
    "the log-probability": ("variation_noise", "log_probability"),
    "the logit difference": ("variation_noise", "logit_difference"),
    "swapped subjects": ("variation_swap", "probability"),
    "BOS switched": ("variation_bos", "probability"),
}
_DIMS = ("restored", "stage", "pinned")


def fact_controls(controls: xr.Dataset) -> xr.Dataset:
    """One model's effects for each fact."""
    measure = measure_of(controls)
    found = {"total": measure.read(controls, "clean") - measure.read(controls, "corrupted")}
    found["effect"] = measure.effect(controls, "stage")
    if "p_single" in controls or "score_single" in controls:
        found["single"] = measure.effect(controls, "single")
    effects = xr.Dataset(found).reset_coords(drop=True).compute().astype(float)
    return effects.where(effects.total.notnull()).assign_coords(model=controls.model.item())


def _named(summary: xr.Dataset, name: str) -> xr.Dataset:
    return summary.rename(low=f"{name}_low", high=f"{name}_high")


def _supplier(sizes: xr.DataArray, lead: xr.Dataset) -> str:
    """From the sizes of the later early layers' effects, and the MLPs' lead over attention."""
    attn, mlp = (sizes.sel(restored=module, pinned="other").item() for module in ("attn", "mlp"))
    if attn == mlp == "clear":
        return "both"
    if mlp == "clear" and lead.low > 0:
        return "mlp"
    if attn == "clear" and lead.high < 0:
        return "attn"
    if attn == mlp == "little":
        return "together" if sizes.sel(restored="both", pinned="nothing") == "clear" else "neither"
    return "unclear"


def _summary(controls: xr.Dataset) -> xr.Dataset:
    facts, mean = fact_controls(controls), partial(summarise, bounds=effect_bounds(measure_of(controls).score))
    total, effect = mean(facts.total, "total"), mean(facts.effect, "effect")
    share = 100 * summarise_ratio(facts.effect, facts.total.broadcast_like(facts.effect), "share")
    count = facts.total.count()
    can_tell = (count >= ENOUGH_FACTS) & (total.low > 0) & (total.total > SMALLEST_EFFECT)
    is_clear = can_tell & (effect.low > 0) & (share.share >= MATTERS)
    size = xr.where(is_clear, "clear", xr.where(can_tell & (share.high < MATTERS), "little", "unclear")).astype(object)
    later = facts.effect.sel(stage="later", pinned="other", drop=True)
    lead = summarise(later.sel(restored="mlp", drop=True) - later.sel(restored="attn", drop=True), "lead")
    parts = [effect, _named(share.where(total.low > 0), "share"), _named(total, "total")]
    parts += [_named(mean(facts.single, "single"), "single")] if "single" in facts else []
    return xr.merge(parts, compat="override", join="exact").assign(
        size_class=size,
        supplier=np.array(_supplier(size.sel(stage="later"), lead), dtype=object),
        n_facts=count,
        n_layers=int(controls.n_layers),
    )


def control_effects(controls: Results) -> xr.Dataset:
    """The mean effects of the controls, and which module supplies the fact after the first block.

    Effects are in the unit of the score: probabilities by default, and otherwise nats. An effect's `size_class` is
    "clear" if its interval lies above 0 and it is at least a tenth of the total effect, "little" if its interval lies
    below that tenth, and otherwise "unclear". With fewer than 10 facts it is always "unclear".

    Args:
        controls: The results of `tr.Controls`, or a store that holds them.

    Returns:
        A dataset by model. `effect`, its 95% interval `low` to `high`, its `share` of the total effect in percent, and
        its `size_class` are by `restored`, `stage` and `pinned`. `single` is by module, layer and `pinned`. It, `share`
        and the `total` effect have intervals named like `total_low`. `supplier` is "mlp", "attn", "both", "together"
        (neither has an effect without the other), "neither" or "unclear". `n_facts` and `n_layers` are counts.

    Examples:
        >>> controls = store["controls"]
        >>> tr.analysis.control_effects(controls).supplier.item()  # six facts are too few
        'unclear'
    """
    controls = dataset_of(controls, "controls", dims=_DIMS, variables=("p_stage", "score_stage"))
    if "score" in controls.dims:
        raise TraceError("This needs one score: pass the results of tr.Controls.")
    return measure_of(controls).label(by_model(_summary, controls))


def _parts(controls: xr.Dataset, ids: dict[str, str]) -> xr.Dataset:
    facts = fact_controls(controls)
    parts = xr.concat([facts.effect.sel(cell, drop=True) for cell in PARTS.values()], "part")
    found = xr.Dataset({"effect": parts, "total": facts.total.broadcast_like(parts)}, {"part": list(PARTS)})
    return found.assign_coords(prompt=[ids[fact] for fact in found.prompt.values])


def _difference(first: xr.Dataset, second: xr.Dataset, tests: int) -> xr.Dataset:
    shared = (first.total.notnull() & second.total.notnull()).any("part")
    is_paired = int(shared.sum()) >= ENOUGH_FACTS
    one, other = ((side.effect, side.total.where(shared | (not is_paired))) for side in (first, second))
    found = summarise_ratio_difference(one, other, "difference")
    # Among many comparisons, some 95% interval is bound to miss 0.
    strict = summarise_ratio_difference(one, other, "difference", level=1 - 0.05 / tests)
    found = found.assign({name: 100 * found[name] for name in ("difference", "low", "high")})
    finding = xr.where(strict.low > 0, "more", xr.where(strict.high < 0, "less", "unclear"))
    finding = xr.where((found.low > -ALIKE_POINTS) & (found.high < ALIKE_POINTS), "alike", finding)
    count = np.minimum(found.n_first, found.n_second)
    finding = finding.where(count >= ENOUGH_FACTS, "unclear").astype(object)
    return found[["difference", "low", "high"]].assign(finding=finding, n_facts=count, paired=is_paired)


def control_differences(controls: Results) -> xr.Dataset:
    """How each pair of models differs in three parts of the total effect.

    The parts are what the first block restores, and what attention and the MLPs restore in the later early layers with
    the other pinned. Two models that share at least 10 facts are compared on those, fact by fact. Otherwise each is
    taken with all its facts. A `finding` is "alike" if the 95% interval lies within 20 points of 0. Otherwise it is
    "more" or "less" if the difference holds after a Bonferroni correction for all pairs and parts, and else "unclear".

    Args:
        controls: The results of `tr.Controls` on several models, or a store that holds them.

    Returns:
        A dataset by `pair` and `part`. `difference` is the part's percentage of the total effect in the model `first`,
        less that in the model `second`. It comes with `low`, `high`, `finding`, `n_facts` and `paired`.

    Examples:
        >>> controls = store["controls"]
        >>> twins = controls.isel(model=[0, 0]).assign_coords(model=["a", "b"])
        >>> tr.analysis.control_differences(twins).difference.values
        array([[0., 0., 0.]])
    """
    controls = dataset_of(controls, "controls", dims=_DIMS, variables=("p_stage", "score_stage"))
    ids = originals([controls]).id.to_dict()
    parts = by_model(lambda single: _parts(single, ids), controls)
    pairs = list(itertools.combinations([name for name in np.atleast_1d(controls.model) if name in parts.model], 2))
    if not pairs:
        raise TraceError("There is only one model here: study two or more to compare them.")
    tests = len(pairs) * len(PARTS)
    found = [_difference(parts.sel(model=a, drop=True), parts.sel(model=b, drop=True), tests) for a, b in pairs]
    first, second = (("pair", list(names)) for names in zip(*pairs, strict=True))
    return xr.concat(found, "pair").assign_coords(first=first, second=second)


def varied_controls(results: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """The controls under each other score and corruption that `tr.variations` ran, by that choice's name."""
    found = {}
    for choice, (name, score) in VARIED.items():
        if (run := results.get(name)) is not None and "score_stage" in run:
            run = run[["score_clean", "score_corrupted", "score_stage"]].sel(score=score)
            found[choice] = run.rename({old: str(old).replace("score_", "p_") for old in run if score == "probability"})
    return found
