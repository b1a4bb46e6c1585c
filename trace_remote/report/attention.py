"""Figures of heads and edges. Each draws one model: select it with `.sel(model=...)`."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.inputs import Results
from trace_remote.report import inputs
from trace_remote.report.figures import COLOURS, new_figure, own_layers, style

EDGE_STYLES = {
    "subject": ("To the subject", COLOURS["attn"], "o"),
    "others": ("To the other tokens", COLOURS["mlp"], "s"),
    "itself": ("To itself", COLOURS["none"], "^"),
}
NAMED_HEADS = 8


def head_map(effects: Results) -> Figure:
    """A heat map of `analysis.head_effects`, and beside it the strongest heads with their intervals."""
    own = (
        own_layers(inputs.HEADS.of_one(effects), "effect")
        .dropna("head", how="all", subset=["effect"])
        .transpose("head", "layer")
    )
    figure = new_figure(
        f"{own.model.item()}: {own.attrs.get('experiment', 'patching')} one attention head, {int(own.n_facts)} facts",
        3.6,
    )
    grid, ranking = figure.subplots(1, 2, width_ratios=[3, 1])
    values = 100 * own.effect.values
    limit = abs(values).max() or 1
    image = grid.imshow(values, cmap="PuOr", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    style(grid, "Layer", "Head")
    grid.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, ax=grid, pad=0.02)
    best = np.unravel_index(np.argsort(-values, axis=None)[:NAMED_HEADS], values.shape)
    rows = np.arange(len(best[0]))
    ranking.barh(rows, values[best], 0.6, color="#8073ac")  # the map's positive colour
    ranking.hlines(rows, 100 * own.low.values[best], 100 * own.high.values[best], color="black", linewidth=1)
    ranking.set_yticks(
        rows, [f"layer {own.layer.values[at]}, head {own['head'].values[head]}" for head, at in zip(*best, strict=True)]
    )
    ranking.set(xlabel="Effect on p(object) (points)", ylim=(len(rows) - 0.5, -0.5))
    ranking.spines[["top", "right"]].set_visible(False)
    return figure


def edge_curves(effects: Results) -> Figure:
    """Curves of `analysis.edge_effects`, with their intervals."""
    own = own_layers(inputs.EDGES.of_one(effects), "change")
    figure = new_figure(f"{own.model.item()}: cutting the last token's attention, {int(own.n_facts.max())} facts", 2.9)
    axes = figure.subplots()
    for edge in own.edge.values:
        curve, (label, colour, marker) = own.sel(edge=edge), EDGE_STYLES[edge]
        label += f" ({int(curve.n_facts)} facts)" if curve.n_facts < own.n_facts.max() else ""
        axes.plot(own.layer, curve.change, marker=marker, markersize=3, color=colour, label=label)
        axes.fill_between(own.layer, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)
    axes.axhline(0, color="black", linewidth=0.6)
    style(axes, "Centre of the cut layers", "Change in p(object) (%)")
    figure.legend(loc="outside right center", frameon=False)
    return figure
