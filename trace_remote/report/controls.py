"""The controls as figures and tables."""

from __future__ import annotations

import xarray as xr
from matplotlib.figure import Figure

from trace_remote import analysis
from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.inputs import Results
from trace_remote.layer_names import layers_named
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import Ax
from trace_remote.report.comparison import depth_curves, model_panels
from trace_remote.windows import stages

CONTROLS = inputs.Drawn(
    analysis.control_effects,
    "control_effects(controls)",
    ("single", "effect", "total", "n_facts"),
    ("restored", "stage", "pinned", "module", "layer"),
)
_ROWS = (
    ("Layer 0: both terms", "both", "first"),
    ("attention", "attn", "first"),
    ("MLP", "mlp", "first"),
    ("Early layers: attention", "attn", "early"),
    ("MLPs", "mlp", "early"),
    ("Without layer 0: attention", "attn", "later"),
    ("MLPs", "mlp", "later"),
)
_PINS = {"nothing": ("Nothing pinned", -0.17, None), "other": ("Other module pinned", 0.17, "white")}
_RESTORED = {"attn": "Attention", "mlp": "MLP", "both": "Both"}


def _named(stage: str, controls: xr.Dataset) -> str:
    layers = stages(int(controls.n_layers))[stage]
    return layers_named(layers[0], layers[-1])


def _effects(controls: xr.Dataset) -> xr.Dataset:
    return analysis.measure_of(controls).scale * controls[["effect", "low", "high"]]


def control_intervals(controls: Results, *, ax: Ax = None) -> Figure:
    """The effects that a verdict rests on: of the first block and of the early layers, with and without a pin.

    Args:
        controls: What `analysis.control_effects` returns, or the controls or a store to take it from.
        ax: One Axes for each model to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.control_intervals(store).savefig("controls.pdf")
    """
    controls = CONTROLS.of_all(controls)
    measure, models = analysis.measure_of(controls), list(controls.model.values)
    each = [controls.sel(model=model) for model in models]
    notes = [f"{marks.counted(own.n_facts)}; early: {_named('early', own)}" for own in each]
    title = f"{measure.patching.capitalize()} the last subject token{marks.corrupted_by(measure)}, with 95% intervals"
    with model_panels(ax, title, models, (measure.axis_label, ""), notes, left=1.45) as sheet:
        for axes, own in zip(sheet.panels, each, strict=True):
            axes.axvline(0, color="black", linewidth=0.5)
            axes.axvline(measure.scale * float(own.total), color="black", linestyle=":", label="Total effect")
            axes.axhspan(-0.5, 4.5, color=marks.FIRST_BLOCK, alpha=0.1, linewidth=0, label=marks.HOLDS_LAYER_0)
            effects = _effects(own)
            for pinned, (label, offset, face) in _PINS.items():
                axes.plot([], [], "o", color="black", markerfacecolor=face, markersize=3, label=label)
                for row, (_, restored, stage) in enumerate(_ROWS):
                    cell, colour = (
                        effects.sel(restored=restored, stage=stage, pinned=pinned),
                        marks.COLOURS.get(restored, "black"),
                    )
                    axes.plot([cell.low, cell.high], [row + offset] * 2, color=colour, linewidth=0.9)
                    axes.plot(cell.effect, row + offset, "o", color=colour, markerfacecolor=face, markersize=3)
            marks.label_rows(axes, [label for label, _, _ in _ROWS])
    return sheet.figure


def single_layer_curves(controls: Results, *, ax: Ax = None) -> Figure:
    """Curves of the effect of one layer's attention or MLP at the last subject token, by relative depth.

    Args:
        controls: What `analysis.control_effects` returns, or the controls or a store to take it from.
        ax: One Axes for each model to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.single_layer_curves(store).savefig("layers.pdf")
    """
    controls = CONTROLS.of_all(controls)
    measure, names = analysis.measure_of(controls), {"single": "single", "single_low": "low", "single_high": "high"}
    curves = measure.scale * controls[list(names)].sel(pinned="nothing").rename(names)
    counts = zip(controls.n_facts.values, controls.n_layers.values, strict=True)
    notes = [f"{marks.counted(facts)}; {marks.counted(layers, 'layer')}" for facts, layers in counts]
    title = f"{measure.patching.capitalize()} one layer alone at the last subject token{marks.corrupted_by(measure)}"
    labels = ("Layer (relative)", measure.axis_label.replace(" (", "\n("))
    with model_panels(ax, title, list(controls.model.values), labels, notes) as sheet:
        depth_curves(sheet, curves.assign_coords(first_layer=curves.layer), "single", "module", measure.patched)
    return sheet.figure


def control_rows(controls: xr.Dataset) -> list[list[str]]:
    """`analysis.control_effects` as text, its header first."""
    patched = analysis.measure_of(controls).patched.capitalize()
    rows = [["Model", patched, "In", "Nothing pinned", "The other module pinned", "All else pinned"]]
    for model in controls.model.values:
        own = controls.sel(model=model)
        table = _effects(own).reset_coords(drop=True).to_dataframe(["stage", "restored", "pinned"])
        for (stage, restored), cells in table.groupby(["stage", "restored"], sort=False):
            if cells.effect.notna().any():
                texts = map(with_interval, cells.effect, cells.low, cells.high, strict=True)
                rows.append([str(model), _RESTORED[restored], _named(stage, own), *texts])
    return rows


def difference_rows(differences: xr.Dataset) -> list[list[str]]:
    """`analysis.control_differences` as text, its header first."""
    rows = [["First", "Second", "Part", "Difference (% of the total effect)", "Finding", "Facts"]]
    for row in differences.to_dataframe().reset_index().to_dict("records"):
        facts = f"{row['n_facts']} shared" if row["paired"] else f"each one's own, at least {row['n_facts']}"
        difference = with_interval(row["difference"], row["low"], row["high"], digits=0)
        rows.append([row["first"], row["second"], row["part"], difference, row["finding"], facts])
    return rows
