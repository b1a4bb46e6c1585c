"""Attention's and the MLP's shares of early recall at the last subject token, and how models differ in them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from trace_remote.analysis.intervals import TAILS, by_model, resampling_weights
from trace_remote.analysis.objects import fact_rates
from trace_remote.errors import TraceError

FEWEST_FACTS = 5
"""With fewer, a bootstrap interval means nothing."""
ALIKE_POINTS = 20
MODULES = ["attn", "mlp"]
CHOICES = {
    "as in the study": ("variation_noise", "probability", "fifth"),
    "window of 1": ("variation_noise", "probability", "1"),
    "window of 10": ("variation_noise", "probability", "10"),
    "log-probability": ("variation_noise", "log_probability", "fifth"),
    "logit difference": ("variation_noise", "logit_difference", "fifth"),
    "swapped subject": ("variation_swap", "probability", "fifth"),
    "BOS switched": ("variation_bos", "probability", "fifth"),
}


def _early_mean(values: xr.DataArray, layers: xr.DataArray) -> xr.DataArray:
    early = values.isel(layer=values.layer.values < max(1, int(layers) // 2)).sel(module=MODULES)
    mean = early.compute().astype(float).mean("layer")
    return mean.drop_vars([name for name in mean.coords if name not in ("model", "prompt", "module")])


def _restoration(own: xr.Dataset) -> xr.DataArray:
    at_subject = own.p_restored.compute().sel(position=(own.subject_end - 1).astype(int))
    return _early_mean(at_subject - own.p_corrupted, own.n_layers)


def _stacked(parts: dict[str, xr.DataArray], dim: str) -> xr.DataArray:
    with_models = [part if "model" in part.dims else part.expand_dims("model") for part in parts.values()]
    models = list(dict.fromkeys(model for part in with_models for model in part.model.values))
    return xr.concat(with_models, dim, join="outer").assign_coords({dim: list(parts)}).sel(model=models)


def _with_relations(effects: xr.DataArray, datasets: list[xr.Dataset]) -> xr.DataArray:
    relations = {label: own for ds in datasets for label, own in zip(ds.prompt.values, ds.relation.values, strict=True)}
    return effects.assign_coords(relation=("prompt", [relations[label] for label in effects.prompt.values]))


def early_effects(results: Mapping[str, xr.Dataset], corpus: Any = None) -> xr.DataArray:
    """What each module does for each fact in the first half of the layers, by each experiment that `results` holds.

    Restoration: the indirect effect. Severing: the effect of the hidden state that is lost. Knockout: the fall in the
    objects rate. `results["knockout"]` may be `fact_rates` of it, to choose k and the threshold.
    """
    measures = {
        "restoration": _restoration,
        "severing": lambda own: _early_mean(own.p_unsevered - own.p_severed, own.n_layers),
        "knockout": lambda own: _early_mean(own.objects_rate_clean - own.objects_rate, own.n_layers),
    }
    datasets = {name: results[name] for name in measures if name in results}
    if not datasets:
        raise TraceError(
            "There is nothing to compare: pass a store, or a dict, with a restoration, severing or knockout."
        )
    if "knockout" in datasets and "objects_rate" not in datasets["knockout"]:
        datasets["knockout"] = fact_rates(datasets["knockout"], corpus)
    effects = _stacked({name: by_model(measures[name], dataset) for name, dataset in datasets.items()}, "experiment")
    return _with_relations(effects, list(datasets.values())).transpose("model", "experiment", "prompt", "module")


def varied_effects(results: Mapping[str, xr.Dataset]) -> xr.DataArray:
    """`early_effects` of restoration and severing under each `choice` of method, from the `variations`."""
    datasets = {name: results[name].compute() for name, _, _ in CHOICES.values() if name in results}
    if not datasets:
        raise TraceError("There are no variations here: run the study with --robust, or with tr.variations(facts).")

    def effects(name: str, score: str, window: str) -> xr.DataArray:
        chosen = datasets[name].sel(score=score, restored_window=window)
        measures = {
            "restoration": lambda own: _early_mean(own.score_restored - own.score_corrupted, own.n_layers),
            "severing": lambda own: _early_mean(own.score_unsevered - own.score_severed, own.n_layers),
        }
        return _stacked(
            {experiment: by_model(measure, chosen) for experiment, measure in measures.items()}, "experiment"
        )

    found = _stacked({choice: effects(*how) for choice, how in CHOICES.items() if how[0] in datasets}, "choice")
    return _with_relations(found, list(datasets.values())).transpose(
        "model", "choice", "experiment", "prompt", "module"
    )


def _shares(effects: np.ndarray) -> np.ndarray:
    """From (fact, module): attention's share of the mean effects, then that in each resample; NaN if none."""
    weights = np.vstack([np.ones(len(effects)), resampling_weights(len(effects))])
    sums = (weights @ effects).clip(min=0)
    with np.errstate(invalid="ignore"):
        return 100 * sums[:, 0] / sums.sum(1)


def _bounds(values: np.ndarray, widest: tuple[float, float], count: int) -> tuple[float, float, float, int]:
    """A resample with no effect to share out could have any share, so it counts against both ends."""
    ends = [np.quantile(np.nan_to_num(values[1:], nan=end), tail) for end, tail in zip(widest, TAILS, strict=True)]
    low, high = ends if count >= FEWEST_FACTS else (np.nan, np.nan)
    return values[0], low, high, count


def _share(effects: np.ndarray) -> tuple[float, float, float, int]:
    own = effects[np.isfinite(effects).all(1)]
    return _bounds(_shares(own), (0, 100), len(own)) if len(own) else (np.nan, np.nan, np.nan, 0)


def _difference(first: np.ndarray, second: np.ndarray) -> tuple[float, float, float, int]:
    both = np.isfinite(first + second).all(1)
    if not both.any():
        return np.nan, np.nan, np.nan, 0
    return _bounds(_shares(first[both]) - _shares(second[both]), (-100, 100), int(both.sum()))


def _summary(function: Any, name: str, *effects: xr.DataArray) -> xr.Dataset:
    found = xr.apply_ufunc(
        function,
        *(own.sortby("prompt") for own in effects),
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


def recall_shares(effects: xr.DataArray, by_relation: bool = False) -> xr.Dataset:
    """From `early_effects` or `varied_effects`: `attn_share` and `mlp_share` in percent, with attention's 95% interval.

    Each experiment's `finding` is "mlp" or "attn" if the interval lies on that side of 50, and else "unclear". The
    `verdict` is the finding of most of the experiments, and "unclear" if there is none such or any two disagree.
    """
    if by_relation:
        names, counts = np.unique(effects.relation.values, return_counts=True)
        names = names[np.argsort(-counts, kind="stable")]
        parts = [recall_shares(effects.isel(prompt=effects.relation.values == name)) for name in names]
        return xr.concat(parts, xr.DataArray(names, dims="relation"))
    shares = _summary(_share, "attn_share", effects)
    finding = xr.where(shares.high < 50, "mlp", xr.where(shares.low > 50, "attn", "unclear"))
    return _with_verdict(shares.assign(mlp_share=100 - shares.attn_share), finding)


def share_differences(effects: xr.DataArray) -> xr.Dataset:
    """For each `pair` of models, on the facts that both have: attention's share in the `first` less the `second`'s.

    A `finding` is "alike" if the 95% interval lies within 20 points of 0; otherwise "more" or "less" if it excludes 0.
    """
    pairs = list(itertools.combinations(effects.model.values, 2))
    if not pairs:
        raise TraceError("There is only one model here: study two or more to compare them.")
    first, second = (xr.DataArray(list(names), dims="pair") for names in zip(*pairs, strict=True))
    found = _summary(_difference, "difference", *(effects.sel(model=own).drop_vars("model") for own in (first, second)))
    finding = xr.where(found.low > 0, "more", xr.where(found.high < 0, "less", "unclear"))
    finding = xr.where((found.low > -ALIKE_POINTS) & (found.high < ALIKE_POINTS), "alike", finding)
    return _with_verdict(found, finding).assign_coords(first=first, second=second)
