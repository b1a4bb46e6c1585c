"""Figures of one model's heads and edges."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_remote.analysis.doubts import rests_on_one_fact
from trace_remote.analysis.inputs import Results
from trace_remote.analysis.measure import measure_of
from trace_remote.layer_names import layers_named, window_named
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import COLUMN, PAGE, Ax, canvas
from trace_remote.report.heat_maps import NEGATIVE, ONE_FACT, POSITIVE, colour_bar, heat_map, mark_doubts
from trace_remote.report.marks import COLOURS, EDGE_NAMES, counted

EDGE_STYLES = {"subject": (COLOURS["attn"], "o"), "others": (COLOURS["mlp"], "s"), "itself": (COLOURS["none"], "^")}
NAMED_HEADS = 8


def strongest_heads(heads: xr.Dataset) -> list[xr.Dataset]:
    """Of one model, those whose effects are furthest from zero, whichever their sign."""
    sizes = abs(heads.effect).transpose("head", "layer").values
    order = np.argsort(-sizes, axis=None, kind="stable")[: min(NAMED_HEADS, int(heads.effect.count()))]
    return [
        heads.isel(head=head, layer=layer) for head, layer in zip(*np.unravel_index(order, sizes.shape), strict=True)
    ]


def _rank_heads(axes: Axes, best: list[xr.Dataset]) -> None:
    for row, head in enumerate(best):
        axes.barh(row, float(head.effect), 0.6, color=POSITIVE if head.effect > 0 else NEGATIVE)
        axes.hlines(row, float(head.low), float(head.high), color="black", linewidth=1)
        if rests_on_one_fact(head, "effect"):
            axes.plot(float(head.effect), row, "x", color="black", markersize=3.6, markeredgewidth=0.6, label=ONE_FACT)
    axes.axvline(0, color="black", linewidth=0.6)
    marks.label_rows(
        axes, [f"{layers_named(head.first_layer, head.last_layer)}, head {int(head['head'])}" for head in best]
    )


def head_map(effects: Results, *, ax: Ax = None) -> Figure:
    """A heat map of one model's heads, and beside it the strongest heads, of either sign, with their 95% intervals.

    The map has the marks of `restoration_maps`.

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
    title = f"{heads.model.item()}: {action} one attention head{marks.corrupted_by(measure)}, {counted(heads.n_facts)}"
    heads = measure.scale * heads.drop_vars("n_facts")
    with canvas(ax, title, (PAGE, 2.6), 2, width_ratios=[2, 1]) as sheet:
        grid, ranking = sheet.panels
        image = heat_map(grid, heads.effect)
        mark_doubts(image, heads, "effect")
        colour_bar(image, heads.effect, ax=grid, pad=0.02).set_ylabel(f"Effect ({measure.unit})")
        marks.label_layers(grid, f"Layer L. Patched: {window_named(int(heads.window))}", "Head")
        numbers = heads["head"].values
        rows = np.arange(0, len(numbers), -(-len(numbers) // 12))
        grid.set_yticks(rows, numbers[rows])
        _rank_heads(ranking, strongest_heads(heads))
        sheet.legend(is_filled=True)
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
    title = f"{edges.model.item()}: cutting the last token's attention, {counted(edges.n_facts.max())}"
    with canvas(ax, title, (COLUMN, 2.4)) as sheet:
        (axes,) = sheet.panels
        for edge in edges.edge.values:
            curve, label, (colour, marker) = edges.sel(edge=edge), EDGE_NAMES[edge], EDGE_STYLES[edge]
            label += (
                f" ({counted(curve.n_facts) if curve.n_facts else 'n/a'})"
                if curve.n_facts < edges.n_facts.max()
                else ""
            )
            marks.band(axes, edges.layer, curve, "change", colour, marker=marker, label=label)
        axes.axhline(0, color="black", linewidth=0.6)
        marks.shade_first_block(axes, edges)
        marks.label_layers(axes, f"Layer L. Cut: {window_named(int(edges.window))}", "Change in p(object) (%)")
        sheet.legend()
    return sheet.figure
