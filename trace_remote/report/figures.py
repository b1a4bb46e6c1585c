"""The paper's figures. Each takes what `analysis` returns, or the results to analyse, and gives a Figure.

The first three draw one model: select it with `.sel(model=...)`.
"""

from __future__ import annotations

import io

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.inputs import Results
from trace_remote.errors import TraceError
from trace_remote.report import inputs
from trace_remote.report.tables import NAMES, SCORE_NAMES, drop_rate_rows

COLOURS = {"none": "#8a8a8a", "attn": "#d55e00", "mlp": "#0072b2"}  # Okabe and Ito's, for colour-blind readers
ROLE_NAMES = {
    "before_subject": "Before the subject",
    "subject_first": "First subject token",
    "subject_middle": "Middle subject tokens",
    "subject_last": "Last subject token",
    "first_subsequent": "First subsequent token",
    "further": "Further tokens",
    "last": "Last token",
}
WIDTH = 11


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been imported."""
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=100)
        return image.getvalue()


def new_figure(title: str, height: float, fitted: bool = True) -> Figure:
    figure = _NotebookFigure(figsize=(WIDTH, height), layout="constrained" if fitted else None)
    figure.suptitle(
        title, **({} if fitted else {"y": 1 - 0.05 / height}), x=0.005, ha="left", fontweight="bold", parse_math=False
    )
    return figure


def own_layers(result: xr.Dataset, variable: str) -> xr.Dataset:
    """One model's result, without the layers that only deeper models have."""
    return result.dropna("layer", how="all", subset=[variable])


def style(axes: Axes, xlabel: str, ylabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def restoration_maps(aie: Results) -> Figure:
    """Heat maps of `analysis.aie`: token roles by layers, one for each module."""
    own = own_layers(inputs.AIE.of_one(aie), "aie").dropna("role", how="all", subset=["aie"])
    figure = new_figure(
        f"{own.model.item()}: average indirect effect, {int(own.n_facts.max())} facts", 1.3 + 0.28 * own.sizes["role"]
    )
    panels = figure.subplots(1, own.sizes["module"], sharey=True, squeeze=False)[0]
    for axes, module in zip(panels, own.module.values, strict=True):
        values = 100 * own.aie.sel(module=module).transpose("role", "layer").values
        limit = np.nanmax(abs(values)) or 1
        image = axes.imshow(values, cmap="PuOr", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
        axes.set(title=NAMES[module], xlabel="Layer" if module == "hidden" else "Centre of the restored layers")
        axes.set_yticks(range(len(values)), [ROLE_NAMES[role] for role in own.role.values])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=7))
        scale = figure.colorbar(image, ax=axes, pad=0.02)
        scale.ax.set_ylim(min(0, np.nanmin(values)), limit)
    scale.set_label("AIE (points)")
    return figure


def severing_bars(severed: Results) -> Figure:
    """Bars of `analysis.severed_aie`, with their intervals."""
    own = 100 * own_layers(inputs.SEVERED.of_one(severed), "aie")
    figure = new_figure(f"{own.model.item()}: restoring the last subject token with a module severed", 2.9)
    axes = figure.subplots()
    labels = {"none": "Nothing severed", "attn": "Attention severed", "mlp": "MLP severed"}
    for offset, name in enumerate(own.severed.values, -1):
        bars, x = own.sel(severed=name), own.layer + 0.28 * offset
        axes.bar(x, bars.aie, 0.28, color=COLOURS[name], label=labels[name])
        axes.vlines(x, bars.low, bars.high, color="black", linewidth=0.6, alpha=0.6)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.margins(x=0.01)
    style(axes, "Layer of the restored hidden state", "AIE (points)")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def objects_rate_curves(rates: Results) -> Figure:
    """Curves of `analysis.objects_rate`, and of exact match beside it."""
    own = own_layers(inputs.OBJECTS_RATE.of_one(rates), "objects_rate")
    figure = new_figure(f"{own.model.item()}: objects rate under knockout, {int(own.n_subjects)} subjects", 2.9)
    panels = figure.subplots(1, 2)
    for axes, rate, label in zip(panels, ("objects_rate", "exact_rate"), ("Objects rate", "Exact match"), strict=True):
        axes.axhline(float(own[f"{rate}_clean"]), color=COLOURS["none"], linestyle="--", label="Nothing blocked")
        for module, marker in zip(own.module.values, "os", strict=False):
            curve, colour = own.sel(module=module), COLOURS[module]
            axes.plot(
                own.layer, curve[rate], marker=marker, markersize=3, color=colour, label=f"{NAMES[module]} blocked"
            )
            if rate == "objects_rate":
                axes.fill_between(own.layer, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)
        axes.set_ylim(bottom=0)
        style(axes, "First blocked layer", f"{label} (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def gini_bars(gini: Results) -> Figure:
    """Bars of `analysis.gini` for every model, each labelled with its peak layer."""
    gini = inputs.GINI.of_all(gini)
    if not {"attn", "mlp"} <= set(gini.module.values) or gini.sizes["scaling"] < 2:
        raise TraceError("This shows attn and mlp under both scalings: keep them all in the selection.")
    rows = np.arange(gini.sizes["model"])
    figure = new_figure("Concentration of the AIE over layers, at the last subject token", 1.4 + 0.5 * len(rows))
    titles = {"minmax": "Scaled to [0, 1], as in the paper's code", "positive": "Negative values clipped"}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (scaling, title) in zip(panels, titles.items(), strict=True):
        for offset, module in ((-0.2, "attn"), (0.2, "mlp")):
            own = gini.sel(module=module, scaling=scaling)
            bars = axes.barh(rows + offset, own.gini, 0.38, color=COLOURS[module], label=NAMES[module])
            axes.bar_label(bars, [f"peak {layer:.0f}" for layer in own.peak_layer.values], padding=3, fontsize=8)
        axes.set(title=title, xlabel="Gini coefficient", xlim=(0, 1.1), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(rows, gini.model.values, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def edit_score_bars(scores: Results) -> Figure:
    """Bars of `analysis.edit_scores` for every model, with their intervals."""
    scores = inputs.EDIT_SCORES.of_all(scores)
    rows = np.arange(scores.sizes["model"])
    figure = new_figure("Edits, with 95% intervals", 1.3 + 0.42 * len(rows))
    for axes, name in zip(figure.subplots(1, 5, sharey=True), ("S", "ES", "PS", "NS", "exact"), strict=True):
        colours = [COLOURS["mlp" if " + " in model else "none"] for model in scores.model.values]
        axes.barh(rows, scores[name], 0.6, color=colours)
        axes.hlines(rows, scores[f"{name}_low"], scores[f"{name}_high"], color="black", linewidth=1)
        axes.set(title=SCORE_NAMES[name].replace(", ", "\n"), xlim=(0, 101), ylim=(len(rows) - 0.5, -0.5))
        axes.set_yticks(rows, [model.replace(" + ", "\n+ ", 1) for model in scores.model.values], parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def drop_rate_table(rates: Results) -> Figure:
    """`analysis.drop_rate` as a table to put in a paper."""
    rows = drop_rate_rows(rates)
    figure = new_figure("Drop rate, with 95% intervals", 0.5 + 0.28 * len(rows))
    axes = figure.subplots()
    axes.set_axis_off()
    table = axes.table(rows, cellLoc="left", colWidths=[0.35, 0.11, 0.11, 0.2, 0.23], loc="center", edges="open")
    table.auto_set_font_size(False)
    for (row, _), cell in table.get_celld().items():
        cell.set(height=1 / len(rows))
        cell.PAD = 0.02
        cell.visible_edges = "B" if row % 2 == 0 else ""
        cell.set_text_props(parse_math=False, fontweight="bold" if row == 0 else "normal")
    return figure
