"""The figure of one model's effects between pairs."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_remote.analysis.inputs import Results
from trace_remote.analysis.pairs import (
    DEFAULT_SCORE,
    VARIABLES,
    chosen_sites,
    pair_effects,
    settings_of_sites,
    strongest_sites,
)
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import COLUMN, PAGE, TALLEST, Ax, canvas
from trace_remote.report.heat_maps import NEGATIVE, POSITIVE, colour_bar, heat_map, mark_doubts
from trace_remote.term_names import NAMES

SCORE_NAMES = {
    "logit_difference": "logit difference",
    "probability": "probability",
    "log_probability": "log-probability",
    "kl_divergence": "KL divergence",
}
PLURALS = {"output": "outputs", "query": "queries", "key": "keys", "value": "values"}
RANKED = 10


def patched_in_words(sites: str, results: xr.Dataset) -> str:
    """What a run patches, and which way."""
    settings = settings_of_sites(results, sites)
    what = {"blocks": "each block", "neurons": "chosen neurons"}.get(sites)
    if sites == "heads":
        parts = (
            "" if settings["parts"] == ["output"] else f"the {_few([PLURALS[part] for part in settings['parts']])} of "
        )
        what = parts + ("chosen heads" if "heads" in settings else "each head")
    elif sites == "paths":
        end = "logits" if settings["to"] == "logits" else f"{PLURALS[settings['part']]} of {_few(settings['to'])}"
        what = f"each head's path to the {end}"
    elif sites == "estimates":
        what = "each head" if "head" in results.estimated_effect.dims else "each neuron"
    action = "denoising" if settings["direction"] == "denoise" else "noising"
    at = f" at {_few([repr(token) for token in settings['tokens']])}" if settings["tokens"] != ["all"] else ""
    return f"{action} {what}{at}{', estimated from gradients' * (sites == 'estimates')}"


def _few(items: list[Any]) -> str:
    return ", ".join(map(str, items[:6])) + f" and {len(items) - 6} more" * (len(items) > 6)


def _rank(axes: Axes, best: pd.DataFrame) -> None:
    rows = np.arange(len(best))
    axes.barh(rows, best.effect, 0.6, color=[POSITIVE if effect > 0 else NEGATIVE for effect in best.effect])
    axes.axvline(0, color="black", linewidth=0.6)
    is_bounded = np.isfinite(best.high - best.low)
    axes.hlines(rows[is_bounded], best.low[is_bounded], best.high[is_bounded], color="black", linewidth=1)
    marks.label_rows(
        axes, [site + " (no bounds)" * bool(np.isinf(low)) for site, low in zip(best.site, best.low, strict=True)]
    )


def pair_maps(results: Results, *, sites: str | None = None, score: str = DEFAULT_SCORE, ax: Ax = None) -> Figure:
    """Heat maps of one model's normalised effects between pairs, and its strongest heads or neurons with 95% intervals.

    Blocks get a map for each module, and heads one for each part. A dot marks a cell whose interval includes zero, and
    a cross one that rests on a single pair. Chosen heads and neurons get the ranking alone.

    Args:
        results: What `patch_pairs`, `patch_paths` or `screen` returns. Choose one model with `.sel(model=...)`.
        sites: Which sites to draw, if the results have several: see `analysis.pair_effects`.
        score: "logit_difference", "probability", "log_probability" or "kl_divergence".
        ax: An Axes for each panel, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> pair = tr.Pair("The capital of France is", "The capital of Italy is", "Paris", "Rome")
        >>> tr.report.pair_maps(tr.patch_paths(model, pair)).savefig("paths.pdf")
    """
    results, sites = chosen_sites(results, sites)
    results = inputs.one_model(results)
    is_chosen = {"heads", "neurons"} & settings_of_sites(results, sites).keys()
    has_maps = not is_chosen and "neuron_index" not in results[VARIABLES[sites]].dims
    maps = _maps(pair_effects(results, sites=sites, score=score)) if has_maps else {}
    best = None if sites == "blocks" else strongest_sites(results, top=RANKED if maps else 20, sites=sites, score=score)
    count = int(results.n_tokens.count())
    title = f"{results.model.item()}: {patched_in_words(sites, results)}, {marks.counted(count, 'pair')}"
    label = f"Share of the gap in {SCORE_NAMES[score]}" if sites != "estimates" else "Estimate, not measured (nats)"
    title += f". {label}" * (sites == "blocks")
    rows = len(best) if best is not None and not maps else next(iter(maps.values())).effect.shape[0]
    height = min(1 + 0.115 * rows, TALLEST - 1) if sites == "blocks" or not maps else 2.5
    panels = len(maps) + (best is not None)
    grid: dict[str, Any] = {"columns": 3} if panels > 3 else {}
    with canvas(ax, title, (PAGE if maps else COLUMN, height * (1 + (panels > 3))), panels, **grid) as sheet:
        for index, (axes, (name, cells)) in enumerate(zip(sheet.panels, maps.items(), strict=False)):
            image = heat_map(axes, cells.effect)
            if count > 1:
                mark_doubts(image, cells, "effect", "pair")
            colour_bar(image, cells.effect, ax=axes, pad=0.02)
            axes.set_title(name)
            marks.label_layers(axes, "Layer", "Head" * (sites != "blocks"))
            if sites == "blocks":
                marks.label_rows(axes, [token[:40] for token in cells.token.values], shown=not index)
            else:
                ticks = np.arange(0, cells.sizes["head"], -(-cells.sizes["head"] // 12))
                axes.set_yticks(ticks, cells["head"].values[ticks])
        if best is not None:
            _rank(sheet.panels[-1], best)
            sheet.panels[-1].set_xlabel(label)
        sheet.legend(is_filled=True)
    return sheet.figure


def _maps(effects: xr.Dataset) -> dict[str, xr.Dataset]:
    """By their titles, each as (row, layer)."""
    # Only a block's map marks layer 0.
    effects = effects.assign_coords(first_layer=effects.layer + ("token" not in effects.dims))
    effects = effects.dropna("layer", how="all", subset=["effect"])
    if "token" in effects.dims:
        effects = effects.dropna("token", how="all", subset=["effect"])
    dim = next((dim for dim in ("module", "part") if dim in effects.dims), None)
    maps = {name: effects.sel({dim: name}) for name in effects[dim].values} if dim else {"": effects}
    return {
        NAMES.get(name, PLURALS.get(name, name).capitalize()): own.transpose(..., "layer") for name, own in maps.items()
    }
