"""What patching between two prompts shows, as means over pairs with their intervals."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from trace_remote.analysis.doubts import mean_without_largest
from trace_remote.analysis.inputs import Results, described, holds, require_dims, settings_of
from trace_remote.analysis.intervals import by_model, each_model, summarise_ratio
from trace_remote.errors import TraceError
from trace_remote.validation import as_flag, require_choice, require_count

VARIABLES = {
    "blocks": "score_patched",
    "heads": "score_head_patched",
    "neurons": "score_neuron_patched",
    "paths": "score_path_patched",
    "estimates": "estimated_effect",
}
EXPERIMENTS = {
    "pair_blocks": "blocks",
    "pair_heads": "heads",
    "pair_chosen_heads": "heads",
    "pair_neurons": "neurons",
    "pair_paths": "paths",
    "pair_head_estimates": "estimates",
    "pair_neuron_estimates": "estimates",
}
"""The kind of site that each has."""
DEFAULT_SCORE = "logit_difference"
_DIMS = {
    "blocks": ("score", "module", "position", "layer"),
    "heads": ("score", "part", "layer", "head"),
    "neurons": ("score", "neuron"),
    "paths": ("score", "layer", "head"),
    "estimates": ("layer",),
}
_SETTINGS = {"heads": ("parts", "heads"), "neurons": ("neurons",), "paths": ("to", "part"), "estimates": ("points",)}


def settings_of_sites(results: xr.Dataset, sites: str) -> dict[str, Any]:
    """Without those of the dataset's other kinds of site."""
    others = {name for kind, names in _SETTINGS.items() if kind != sites for name in names}
    return {name: value for name, value in settings_of(results).items() if name not in others}


def chosen_sites(given: Any, sites: str | None) -> tuple[xr.Dataset, str]:
    """The dataset that has these sites. Without `sites`, there must be one kind that was measured."""
    require_choice("sites", sites, (None, *VARIABLES))
    if isinstance(given, Mapping) and not isinstance(given, xr.Dataset):
        names = [name for name in EXPERIMENTS if name in given and sites in (None, EXPERIMENTS[name])]
        names = [name for name in names if EXPERIMENTS[name] != "estimates"] or names
        if len(names) > 1:
            raise TraceError(f"There are results of {', '.join(names)}: pass one, as in store[{names[0]!r}].")
        given = given.get(names[0]) if names else given
    kinds = [kind for kind, name in VARIABLES.items() if holds(given, name, "roles", "metadata", "n_tokens")]
    kinds = [kind for kind in kinds if kind == sites or (not sites and (kind != "estimates" or len(kinds) == 1))]
    if not kinds or "branch" in given.dims:
        raise TraceError(
            f"This needs {sites or 'sites'} patched between pairs, and got {described(given)}: pass what patch_pairs, "
            "patch_paths or screen returns."
        )
    if len(kinds) > 1:
        raise TraceError(f"These results have {' and '.join(kinds)}: choose one, as in sites={kinds[0]!r}.")
    last = ("head" if "head" in given.coords else "neuron_index",) * (kinds[0] == "estimates")
    require_dims(given[VARIABLES[kinds[0]]], "prompt", *_DIMS[kinds[0]], *last)
    return given, kinds[0]


def _summary(top: xr.DataArray, bottom: xr.DataArray, texts: xr.DataArray, name: str) -> xr.Dataset:
    """The ratio of their means. Pairs that share their clean prompt are not independent, so they count as one."""
    top, bottom = (values.reset_coords(drop=True) for values in (top, bottom.where(top.notnull())))
    counts = top.count("prompt")
    if 1 < len(set(texts.values)) < len(texts):
        groups = xr.DataArray(texts.values, dims="prompt", name="text")
        top, bottom = (values.groupby(groups).sum(min_count=1).rename(text="prompt") for values in (top, bottom))
    unit = bottom.mean("prompt")
    without_largest = mean_without_largest(top / unit.where(unit != 0))
    return summarise_ratio(top, bottom, name).assign(without_largest=without_largest, n_pairs=counts)


def _changes(results: xr.Dataset, sites: str, score: str, normalise: bool) -> tuple[xr.DataArray, xr.DataArray]:
    """Each pair's effects, and what their mean is divided by."""
    values = results[VARIABLES[sites]].compute()
    ones = xr.ones_like(results.n_tokens, dtype=float).compute()
    if sites == "estimates":
        require_choice("The score of estimates", score, [DEFAULT_SCORE])
        return values, ones
    require_choice("The score", score, results.score.values.tolist())
    clean, corrupted = (results[f"score_{run}"].sel(score=score).compute() for run in ("clean", "corrupted"))
    values = values.sel(score=score)
    change = values - corrupted if settings_of(results)["direction"] == "denoise" else clean - values
    if normalise:
        return change, clean - corrupted
    return -change if score == "kl_divergence" else change, ones


def _by_place(change: xr.DataArray, results: xr.Dataset, by: str | None) -> xr.DataArray:
    """Along `token`, in the place of `position`: the positions with their names, or the roles."""
    roles, tokens = (results[name].transpose("prompt", "position").values for name in ("roles", "tokens"))
    if by == "position" or (by is None and (roles == roles[0]).all()):
        names = []
        for position, own_roles, own_tokens in zip(results.position.values, roles.T, tokens.T, strict=True):
            (role, *other_roles), (token, *other_tokens) = (
                list(dict.fromkeys(own[own != ""])) for own in (own_roles, own_tokens)
            )
            is_named = not other_roles and role != "start" and not role.startswith("after ")
            names.append(
                f"{position}: {token.strip() or repr(token)}{', …' * bool(other_tokens)}{f' ({role})' * is_named}"
            )
        return change.drop_vars("tokens").assign_coords(position=np.array(names, dtype=object)).rename(position="token")
    places = np.arange(roles.shape[1]) / (roles != "").sum(1, keepdims=True)
    order = sorted(set(roles.flat) - {""}, key=lambda role: (role == "last", places[roles == role].mean(), role))
    means = [change.where(results.roles == role).mean("position") for role in order]
    return xr.concat(means, pd.Index(order, name="token", dtype=object))


def pair_effects(
    results: Results,
    *,
    sites: str | None = None,
    score: str = DEFAULT_SCORE,
    normalise: bool = True,
    by: str | None = None,
) -> xr.Dataset:
    """Each site's mean effect over pairs: how far its patch moves the score towards that of the other prompt.

    The effect is positive for a site that carries the answer, in both directions. Normalised, it is a share of the gap
    between the clean and the corrupted run: 0 is no change, and 1 is the whole gap. That is a ratio of two means.

    Args:
        results: What `patch_pairs`, `patch_paths` or `screen` returns, or a store that holds one such experiment.
        sites: "blocks", "heads", "neurons" or "paths", if the results have several. "estimates" gives a screen's
            estimates, which are never normalised.
        score: "logit_difference", "probability", "log_probability" or "kl_divergence".
        normalise: With False, the effect is in the score's own unit.
        by: For blocks, whether pairs are lined up by "position" or by their tokens' "role". The default is by position
            if each position has the same role in all pairs. Tokens that share a role in a pair are averaged.

    Returns:
        A dataset with `effect`, its 95% interval `low` to `high`, and `n_pairs`, by model and site. Blocks have the
        dimension `token` for their positions or roles. `without_largest` is the effect without the pair that adds most
        to it. Pairs that share their clean prompt count as one in the interval, unless all do.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> effects = tr.analysis.pair_effects(tr.patch_pairs(model, pair))
        >>> round(effects.effect.sel(module="hidden", token="4: is (last)", layer=5).item(), 3)
        1.0
    """
    results, sites = chosen_sites(results, sites)
    require_choice("by", by, (None, "position", "role"))

    def average(single: xr.Dataset) -> xr.Dataset:
        change, unit = _changes(single, sites, score, as_flag("normalise", normalise))
        change = _by_place(change, single, by) if "position" in change.dims else change
        return _summary(change, unit, single.text, "effect").assign_coords(model=single.model.item())

    attrs = {"sites": sites, "score": score, "normalised": int(normalise and sites != "estimates")}
    return by_model(average, results).assign_attrs(attrs)


def pair_scores(results: Results) -> xr.Dataset:
    """How the model does on the pairs with no patch. Effects mean little unless the two runs differ clearly.

    Args:
        results: What `patch_pairs`, `patch_paths` or `screen` returns, or a store that holds one such experiment.

    Returns:
        A dataset with each score's `mean` and its 95% interval `low` to `high`, by model, `score` and `run`. The runs
        are "clean", "corrupted" and "gap", the first less the second. `n_right` counts the pairs whose clean prompt
        favours the answer over the foil, of `n_pairs`.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> tr.analysis.pair_scores(tr.patch_pairs(model, pair, positions="last")).n_right.item()
        1
    """
    if not holds(results, "score_clean", "roles", "n_tokens"):
        results = chosen_sites(results, None)[0]
    assert isinstance(results, xr.Dataset)
    if "score_clean" not in results:
        raise TraceError("Estimates have no scores: pass what screen returns, or the run of its measurements.")
    require_dims(results, "prompt", "score")
    require_choice("The score that counts right answers", DEFAULT_SCORE, results.score.values.tolist())

    def average(single: xr.Dataset) -> xr.Dataset:
        clean, corrupted = single.score_clean.compute(), single.score_corrupted.compute()
        runs = xr.concat([clean, corrupted, clean - corrupted], pd.Index(["clean", "corrupted", "gap"], name="run"))
        summary = _summary(runs, xr.ones_like(runs), single.text, "mean").drop_vars("without_largest")
        right = int((clean.sel(score=DEFAULT_SCORE) > 0).sum())
        return summary.assign(n_right=right, n_pairs=single.sizes["prompt"]).assign_coords(model=single.model.item())

    return by_model(average, results)


def strongest_sites(
    results: Results, *, top: int = 10, sites: str | None = None, score: str = DEFAULT_SCORE, normalise: bool = True
) -> pd.DataFrame:
    """The sites whose mean effects are furthest from zero, whichever their sign.

    Of blocks, only attention and the MLPs are ranked, since a hidden state carries all that came before it.

    Args:
        results: What `patch_pairs`, `patch_paths` or `screen` returns, or a store that holds one such experiment.
        top: How many sites to give for each model.
        sites, score, normalise: As for `pair_effects`.

    Returns:
        A table with the columns `model`, `site`, and those of `pair_effects`. A head's output or a neuron is named by
        its layer and its number, as in "9.6", which `patch_paths` and `patch_pairs` accept.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> tr.analysis.strongest_sites(tr.patch_paths(model, pair), top=3).shape
        (3, 7)
    """
    results, sites = chosen_sites(results, sites)
    require_count("top", top, 10**6)
    tables = []
    for single in each_model(results):
        change, unit = _changes(single, sites, score, as_flag("normalise", normalise))
        if "position" in change.dims:
            change = _by_place(change, single, None).drop_sel(module="hidden", errors="ignore")
        # Named first, since there may be too many sites to give each an interval.
        sizes = abs(change.mean("prompt")).reset_coords(drop=True)
        picked: dict[str, tuple] = {}
        for index in np.argsort(-sizes.values, axis=None, kind="stable")[: int(sizes.count())]:
            place = np.unravel_index(index, sizes.shape)
            at = {dim: sizes[dim].values[own] for dim, own in zip(sizes.dims, place, strict=True)}
            picked.setdefault(_site_name(at, single), place)
            if len(picked) == top:
                break
        indices = np.array(list(picked.values()), dtype=int).reshape(-1, sizes.ndim).T
        best = change.isel({dim: xr.DataArray(own, dims="site") for dim, own in zip(sizes.dims, indices, strict=True)})
        table = _summary(best, unit, single.text, "effect").to_dataframe().reset_index(drop=True)
        tables.append(pd.concat([pd.DataFrame({"model": single.model.item(), "site": list(picked)}), table], axis=1))
    if not tables:
        raise TraceError("The dataset holds no pairs: select fewer coordinates, or other ones.")
    return pd.concat(tables, ignore_index=True)


def _site_name(at: dict[Any, Any], results: xr.Dataset) -> str:
    """`at` has the labels of a cell."""
    if "neuron" in at:
        return at["neuron"]
    if "token" in at:
        return f"{at['module']} {at['layer']} at {at['token']}"
    part, index = at.get("part", "output"), at["head" if "head" in at else "neuron_index"]
    sharing = settings_of(results).get("heads_per_key", 1) if part in ("key", "value") else 1
    first = index - index % sharing
    return f"{at['layer']}.{first}{f'–{first + sharing - 1}' * (sharing > 1)}{f' {part}' * (part != 'output')}"
