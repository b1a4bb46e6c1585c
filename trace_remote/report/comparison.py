"""Figures of several models side by side, on shared scales and by relative depth."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_remote.analysis.inputs import MEASURED, Results, dataset_of
from trace_remote.analysis.intervals import each_model
from trace_remote.report import inputs
from trace_remote.report.figures import COLOURS, ROLE_NAMES, new_figure, own_layers
from trace_remote.report.tables import NAMES

EXPERIMENT_STYLES = {"restoration": ("#000000", "o"), "severing": ("#009e73", "s"), "knockout": ("#cc79a7", "^")}
_CORRUPTION_COLOURS = ("#000000", "#009e73", "#cc79a7", "#e69f00")
COLUMNS = 3
_ENDS = ([0, 0.5, 1], ["0", "0.5", "1"])


def _depth(own: xr.Dataset) -> np.ndarray:
    return (own.layer.values + 0.5) / own.sizes["layer"]


def _short(model: str) -> str:
    base, plus, edits = model.partition(" + ")
    return base.rpartition("/")[2] + plus + edits


def _names(result: xr.Dataset) -> list[str]:
    short = [_short(model) for model in result.model.values]
    return short if len(set(short)) == len(short) else list(result.model.values)


def _grid(title: str, shape: tuple[int, int], row_height: float, top: float, **margins: float) -> tuple[Figure, Any]:
    """With fixed margins, since fitting dozens of panels takes many seconds. Heights are in inches."""
    height = top + 0.2 + row_height * shape[0]
    figure = new_figure(title, height, fitted=False)
    margins |= {"top": 1 - top / height, "bottom": 0.5 / height, "hspace": 0.45 / (row_height - 0.45), "wspace": 0.08}
    return figure, figure.subplots(*shape, squeeze=False, gridspec_kw=margins)


def _share_axis(axes: Axes, rows: list[str], shares: xr.Dataset, dim: str) -> None:
    experiments = shares.experiment.values
    for offset, experiment in zip(np.linspace(-0.3, 0.3, len(experiments) + 2)[1:-1], experiments, strict=True):
        own, (colour, marker) = shares.sel(experiment=experiment), EXPERIMENT_STYLES[experiment]
        heights = np.arange(shares.sizes[dim]) + 1.5 * offset
        axes.hlines(heights, own.low, own.high, color=colour, linewidth=1.2)
        axes.plot(own.attn_share, heights, marker, color=colour, markersize=5, label=experiment.capitalize())
    for start, module in ((-3, "mlp"), (50, "attn")):
        axes.axvspan(start, start + 53, color=COLOURS[module], alpha=0.07, linewidth=0)
    axes.set(xlim=(-3, 103), ylim=(shares.sizes[dim] - 0.5, -0.5), xticks=[0, 25, 50, 75, 100])
    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


def share_intervals(shares: Results | xr.DataArray) -> Figure:
    """`analysis.recall_shares` of every model and experiment."""
    shares = inputs.SHARES.of_all(shares)
    figure = new_figure(
        "Attention's share of early recall at the last subject token", 1.3 + 0.5 * shares.sizes["model"]
    )
    axes = figure.subplots()
    _share_axis(axes, _names(shares), shares, "model")
    axes.set_xlabel(
        "← all through the MLPs          Attention's share (%), with 95% interval          all through attention →"
    )
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _panels(title: str, result: xr.Dataset, row_height: float, left: float) -> tuple[Figure, list[Axes]]:
    """A panel for each model."""
    count = result.sizes["model"]
    columns = min(COLUMNS, count)
    figure, grid = _grid(title, (-(-count // columns), columns), row_height, 0.65, left=left, right=0.84)
    for spare in grid.flat[count:]:
        spare.remove()
    for index, (axes, name) in enumerate(zip(grid.flat, _names(result), strict=False)):
        axes.set_title(name, fontsize=10, parse_math=False)
        axes.tick_params(labelleft=index % columns == 0, labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid.flat[:count])


def _finish(figure: Figure, panels: list[Axes], xlabel: str, ylabel: str = "") -> Figure:
    for axes in panels[-COLUMNS:]:
        axes.set_xlabel(xlabel, fontsize=9)
    for axes in panels[::COLUMNS]:
        axes.set_ylabel(ylabel, fontsize=9)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="center right", frameon=False, fontsize=9)
    return figure


def robustness_panel(shares: Results | xr.DataArray) -> Figure:
    """`analysis.recall_shares` of `analysis.varied_effects`: each model under each choice of method."""
    shares = inputs.VARIED_SHARES.of_all(shares)
    figure, panels = _panels("Attention's share of early recall, under other choices", shares, 2.6, 0.13)
    for axes, model in zip(panels, shares.model.values, strict=True):
        _share_axis(axes, list(shares.choice.values), shares.sel(model=model), "choice")
    return _finish(figure, panels, "Attention's share (%)")


def total_effects(corruptions: Results) -> Figure:
    """Each fact's p(object), clean and corrupted, from restorations or severings by their corruption's name."""
    is_named = isinstance(corruptions, Mapping) and not isinstance(corruptions, xr.Dataset)
    named = corruptions if is_named and corruptions and not corruptions.keys() & MEASURED else {"Noise": corruptions}
    by_model: dict[str, dict[str, xr.Dataset]] = {}
    for name, given in named.items():
        for own in each_model(inputs.with_models(dataset_of(given, "restoration", "severing", variable="p_corrupted"))):
            by_model.setdefault(own.model.item(), {})[str(name)] = own
    title = "Each fact's total effect: near the diagonal, corruption did not bite"
    figure, panels = _panels(title, xr.Dataset(coords={"model": list(by_model)}), 2.4, 0.07)
    for axes, measured in zip(panels, by_model.values(), strict=True):
        axes.plot([0, 1], [0, 1], color=COLOURS["none"], linewidth=0.8)
        for index, (name, marker) in enumerate(zip(map(str, named), itertools.cycle("os^Dv"))):
            if name in measured:
                own, colour = measured[name], _CORRUPTION_COLOURS[index % len(_CORRUPTION_COLOURS)]
                axes.plot(own.p_clean, own.p_corrupted, marker, color=colour, markersize=3, alpha=0.6, label=name)
        axes.set(xlim=(0, 1), ylim=(-0.02, 1), xticks=_ENDS[0], xticklabels=_ENDS[1], yticks=[0, 0.5, 1])
    return _finish(figure, panels, "p(object), clean", "Corrupted")


def restoration_grid(aie: Results) -> Figure:
    """Heat maps of `analysis.aie`: a row for each model, and one scale for each module."""
    aie = inputs.AIE.of_all(aie).dropna("role", how="all", subset=["aie"])
    roles, count = [ROLE_NAMES[role] for role in aie.role.values], aie.sizes["model"]
    figure, grid = _grid(
        "Average indirect effect", (count, aie.sizes["module"]), 0.7 + 0.17 * len(roles), 1.25, left=0.16, right=0.98
    )
    inch = 1 / figure.get_figheight()
    for column, module in enumerate(aie.module.values):
        values = 100 * aie.aie.sel(module=module)
        limit = float(abs(values).max()) or 1
        for row, (axes, name) in enumerate(zip(grid[:, column], _names(aie), strict=True)):
            own = values.isel(model=row).dropna("layer", how="all").transpose("role", "layer")
            extent = (0, 1, len(roles) - 0.5, -0.5)
            image = axes.imshow(
                own, cmap="PuOr", vmin=-limit, vmax=limit, aspect="auto", interpolation="none", extent=extent
            )
            axes.set_yticks(*((range(len(roles)), roles) if column == 0 else ([], [])), fontsize=8)
            axes.set_xticks(*(_ENDS if row == count - 1 else ([], [])), fontsize=9)
            if column == 0:
                axes.set_title(
                    f"{name}, {int(aie.n_facts.isel(model=row).max())} facts", loc="left", fontsize=10, parse_math=False
                )
        axes.set_xlabel("Relative depth", fontsize=9)
        box = axes.get_position()
        scale = figure.colorbar(
            image, cax=figure.add_axes((box.x0, 1 - 0.65 * inch, box.width, 0.08 * inch)), orientation="horizontal"
        )
        scale.ax.set_title(f"{NAMES[module]} (points)", fontsize=10, pad=3)
        scale.ax.set_xlim(min(0, float(values.min())), limit)
        scale.ax.tick_params(labelsize=8)
    return figure


def _curves(title: str, result: xr.Dataset, variable: str) -> tuple[Figure, Iterator[tuple[Axes, xr.Dataset]]]:
    figure, panels = _panels(title, result, 2.0, 0.07)
    values = result[[variable, "low", "high"]].to_dataarray()
    low, high = min(0, float(values.min())), float(values.max())
    for axes in panels:
        axes.set(xlim=(0, 1), xticks=_ENDS[0], xticklabels=_ENDS[1], ylim=(low, high + 0.05 * (high - low) or 1))
    models = (own_layers(result.sel(model=model), variable) for model in result.model.values)
    return figure, zip(panels, models, strict=True)


def _band(axes: Axes, curve: xr.Dataset, variable: str, module: str, label: str) -> None:
    line = {"none": ":", "attn": "--", "mlp": "-"}[module]
    axes.plot(_depth(curve), curve[variable], line, color=COLOURS[module], label=label)
    axes.fill_between(_depth(curve), curve.low, curve.high, color=COLOURS[module], alpha=0.15, linewidth=0)


def severing_grid(severed: Results) -> Figure:
    """Curves of `analysis.severed_aie` for every model."""
    figure, panels = _curves(
        "Restoring the last subject token with a module severed", 100 * inputs.SEVERED.of_all(severed), "aie"
    )
    for axes, own in panels:
        for name in own.severed.values:
            _band(axes, own.sel(severed=name), "aie", name, f"{NAMES.get(name, 'Nothing')} severed")
    return _finish(figure, figure.axes, "Relative depth of the restored state", "AIE (points)")


def objects_rate_grid(rates: Results) -> Figure:
    """Curves of `analysis.objects_rate` for every model."""
    figure, panels = _curves("Objects rate under knockout", inputs.OBJECTS_RATE.of_all(rates), "objects_rate")
    for axes, own in panels:
        axes.axhline(float(own.objects_rate_clean), color=COLOURS["none"], linestyle=":", label="Nothing blocked")
        for module in own.module.values:
            _band(axes, own.sel(module=module), "objects_rate", module, f"{NAMES[module]} blocked")
    return _finish(figure, figure.axes, "Relative depth of the first blocked layer", "Objects rate (%)")
