"""Figures of one model's heads and edges."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.inputs import Results
from trace_remote.analysis.measure import measure_of
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import COLUMN, PAGE, Ax, canvas
from trace_remote.report.marks import COLOURS

EDGE_STYLES = {
    "subject": ("To the subject", COLOURS["attn"], "o"),
    "others": ("To the other tokens", COLOURS["mlp"], "s"),
    "itself": ("To itself", COLOURS["none"], "^"),
}
NAMED_HEADS = 8


def head_map(effects: Results, *, ax: Ax = None) -> Figure:
    """A heat map of one model's heads, and beside it the strongest heads with their 95% intervals.

    Args:
        effects: What `analysis.head_effects` returns, or an experiment on heads to take it from. Choose one model with
            `.sel(model=...)`.
        ax: Two Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.head_map(store["head_restoration"]).savefig("heads.pdf")
    """
    heads = inputs.HEADS.of_one(effects).dropna("head", how="all", subset=["effect"]).transpose("head", "layer")
    measure, action = measure_of(heads), heads.attrs.get("experiment", "patching")
    title = (
        f"{heads.model.item()}: {action} one attention head{marks.corrupted_by(measure)}, {int(heads.n_facts)} facts"
    )
    values, low, high = (measure.scale * heads[name] for name in ("effect", "low", "high"))
    best = np.unravel_index(np.argsort(-values.values, axis=None)[:NAMED_HEADS], values.shape)
    with canvas(ax, title, (PAGE, 2.4), 2, width_ratios=[2, 1]) as sheet:
        grid, ranking = sheet.panels
        marks.colour_bar(marks.heat_map(grid, values), values, ax=grid, pad=0.02).set_ylabel(f"Effect ({measure.unit})")
        marks.label_layers(grid, "Layer", "Head")
        grid.yaxis.set_major_locator(MaxNLocator(integer=True))
        rows = np.arange(len(best[0]))
        ranking.barh(rows, values.values[best], 0.6, color="#8073ac")  # the map's positive colour
        ranking.hlines(rows, low.values[best], high.values[best], color="black", linewidth=1)
        places = zip(heads["head"].values[best[0]], heads.layer.values[best[1]], strict=True)
        marks.label_rows(ranking, [f"layer {layer}, head {head}" for head, layer in places])
        is_patched = action == measure.patching
        ranking.set_xlabel(measure.axis_label if is_patched else f"Effect on {measure.quantity} ({measure.unit})")
    return sheet.figure


def edge_curves(effects: Results, *, ax: Ax = None) -> Figure:
    """Curves of the change in p(object) when one model's edges of attention are cut, with their 95% intervals.

    Args:
        effects: What `analysis.edge_effects` returns, or an edge knockout or a store to take it from. Choose one model
            with `.sel(model=...)`.
        ax: An Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.edge_curves(store).savefig("edges.pdf")
    """
    edges = inputs.EDGES.of_one(effects)
    title = f"{edges.model.item()}: cutting the last token's attention, {int(edges.n_facts.max())} facts"
    with canvas(ax, title, (COLUMN, 2.2)) as sheet:
        (axes,) = sheet.panels
        for edge in edges.edge.values:
            curve, (label, colour, marker) = edges.sel(edge=edge), EDGE_STYLES[edge]
            label += f" ({int(curve.n_facts)} facts)" if curve.n_facts < edges.n_facts.max() else ""
            marks.band(axes, edges.layer, curve, "change", colour, marker=marker, label=label)
        axes.axhline(0, color="black", linewidth=0.6)
        marks.label_layers(axes, "Centre of the cut layers", "Change in p(object) (%)")
        sheet.legend()
    return sheet.figure
