"""The paper's figures. Each takes what `analysis` returns, or the results to analyse, and gives a Figure."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from trace_remote.analysis.inputs import Results, dataset_of, settings_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.measure import Measure, measure_of
from trace_remote.errors import TraceError
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import COLUMN, PAGE, TALLEST, Ax, Canvas, canvas
from trace_remote.report.explorer import readable
from trace_remote.report.marks import COLOURS, ROLE_NAMES
from trace_remote.report.tables import NAMES, SCORE_NAMES, drop_rate_rows
from trace_remote.windows import window_size

ROW = 0.15  # of a heat map, in inches
MOST_TOKEN_LABELS = int((TALLEST - 1.6) / ROW)


def _module_maps(sheet: Canvas, effects: xr.DataArray, rows: list[str], measure: Measure, window: str = "") -> None:
    for axes, module in zip(sheet.panels, effects.module.values, strict=True):
        values = measure.scale * effects.sel(module=module)
        bar = marks.colour_bar(marks.heat_map(axes, values), values, ax=axes, location="bottom", aspect=25, pad=0.04)
        bar.set_xlabel(measure.axis_label)
        axes.set_title(NAMES[module])
        marks.label_layers(axes, "Layer" if module == "hidden" else window or f"Centre of the {measure.patched} layers")
        marks.label_rows(axes, rows, shown=axes is sheet.panels[0])


def fact_maps(restoration: Results, *, ax: Ax = None) -> Figure:
    """Heat maps of one fact's indirect effects: its tokens by layers, for each module.

    Args:
        restoration: A restoration of one fact by one model. Choose them with `.isel(prompt=...)` and `.sel(model=...)`.
        ax: One Axes for each module to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.fact_maps(store["restoration"].isel(prompt=0)).savefig("fact.pdf")
    """
    restoration = dataset_of(restoration, "restoration", dims=("module", "position", "layer"))
    facts = next(each_model(inputs.one_model(restoration)), None)
    if facts is None or facts.sizes["prompt"] > 1:
        raise TraceError("This shows one fact that the model was run on: choose it with .isel(prompt=...).")
    fact = inputs.one_fact(facts)
    measure, layers = measure_of(fact), int(fact.n_layers)
    effects = measure.effect(fact).isel(layer=fact.layer.values < layers).dropna("position", how="all")
    tokens = readable(list(fact.tokens.values), fact.text.item())
    every = -(-effects.sizes["position"] // MOST_TOKEN_LABELS)
    rows = [
        (repr(token.strip() or token)[1:-1][:20] + "*" * int(fact.subject_start <= at < fact.subject_end))
        * int((at + 1 - fact.subject_end) % every == 0)
        for at, token in zip(fact.position.values, tokens, strict=True)
        if at in effects.position
    ]
    clean, corrupted = (float(measure.read(fact, run)) for run in ("clean", "corrupted"))
    how = "noise on the subject (*)" if measure.corruption == "noise" else "the subject (*) swapped"
    title = (
        f"{fact.model.item()}: {fact.text.item()[-120:]} → {fact.object.item()}\n{measure.quantity} is {clean:.3g} "
        f"clean, and {corrupted:.3g} with {how}"
    )
    size = window_size(settings_of(fact).get("window", 1), layers)
    window = "Layer" if size == 1 else f"Centre of {size} {measure.patched} layers"
    with canvas(ax, title, (PAGE, 1.05 + ROW * max(2, len(rows) / every)), effects.sizes["module"]) as sheet:
        _module_maps(sheet, effects, rows, measure, window)
    return sheet.figure


def restoration_maps(aie: Results, *, ax: Ax = None) -> Figure:
    """Heat maps of one model's AIE: token roles by layers, for each module.

    Args:
        aie: What `analysis.aie` returns, or a restoration or a store to take it from. Choose one model with
            `.sel(model=...)`.
        ax: One Axes for each module to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.restoration_maps(store).savefig("aie.pdf")
    """
    aie = inputs.AIE.of_one(aie).dropna("role", how="all", subset=["aie"])
    measure, count = measure_of(aie), aie.sizes["module"]
    title = (
        f"{aie.model.item()}: average indirect effect of {measure.patching} a state{marks.corrupted_by(measure)}, "
        f"{int(aie.n_facts.max())} facts"
    )
    with canvas(ax, title, (PAGE if count > 1 else COLUMN, 1.05 + ROW * max(2, aie.sizes["role"])), count) as sheet:
        _module_maps(sheet, aie.aie, [ROLE_NAMES[role] for role in aie.role.values], measure)
    return sheet.figure


def severing_bars(severed: Results, *, ax: Ax = None) -> Figure:
    """Bars of one model's AIE by layer, with nothing, attention or the MLP severed, and their 95% intervals.

    Args:
        severed: What `analysis.severed_aie` returns, or a severing or a store to take it from. Choose one model with
            `.sel(model=...)`.
        ax: An Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.severing_bars(store).savefig("severing.pdf")
    """
    severed = inputs.SEVERED.of_one(severed)
    measure = measure_of(severed)
    title = (
        f"{severed.model.item()}: {measure.patching} the last subject token with a module severed"
        f"{marks.corrupted_by(measure)}, {int(severed.n_facts)} facts"
    )
    with canvas(ax, title, (COLUMN if severed.sizes["layer"] <= 16 else PAGE, 2.2)) as sheet:
        (axes,) = sheet.panels
        for offset, name in enumerate(severed.severed.values, -1):
            bars, x = measure.scale * severed.sel(severed=name), severed.layer + 0.28 * offset
            axes.bar(x, bars.aie, 0.28, color=COLOURS[name], label=f"{NAMES.get(name, 'Nothing')} severed")
            axes.vlines(x, bars.low, bars.high, color="black", linewidth=0.5, alpha=0.6)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.margins(x=0.01)
        marks.label_layers(axes, f"Layer of the {measure.patched} hidden state", measure.axis_label)
        sheet.legend()
    return sheet.figure


def objects_rate_curves(rates: Results, *, ax: Ax = None) -> Figure:
    """Curves of one model's objects rate by the first blocked layer, and of exact match beside it.

    Args:
        rates: What `analysis.objects_rate` returns, or a knockout or a store to take it from. Choose one model with
            `.sel(model=...)`.
        ax: Two Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.objects_rate_curves(store).savefig("knockout.pdf")
    """
    rates = inputs.OBJECTS_RATE.of_one(rates)
    title = f"{rates.model.item()}: objects rate under knockout, {int(rates.n_subjects)} subjects"
    with canvas(ax, title, (PAGE, 2.1), 2) as sheet:
        similar, exact = sheet.panels
        for axes, clean in ((similar, rates.objects_rate_clean), (exact, rates.exact_rate_clean)):
            axes.axhline(float(clean), color=COLOURS["none"], linestyle="--", label="Nothing blocked")
        for module, marker in zip(rates.module.values, "os", strict=False):
            curve, colour = rates.sel(module=module), COLOURS[module]
            marks.band(
                similar, rates.layer, curve, "objects_rate", colour, marker=marker, label=f"{NAMES[module]} blocked"
            )
            exact.plot(rates.layer, curve.exact_rate, marker=marker, markersize=2.5, color=colour)
        for axes, label in ((similar, "Objects rate"), (exact, "Exact match")):
            axes.set_ylim(bottom=0)
            marks.label_layers(axes, "First blocked layer", f"{label} (%)")
        sheet.legend()
    return sheet.figure


def gini_bars(gini: Results, *, ax: Ax = None) -> Figure:
    """Bars of every model's Gini coefficients, each labelled with its peak layer.

    Args:
        gini: What `analysis.gini` returns, or a restoration or a store to take it from.
        ax: Two Axes, one for each scaling, to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.gini_bars(store).savefig("gini.pdf")
    """
    gini = inputs.GINI.of_all(gini)
    if not {"attn", "mlp"} <= set(gini.module.values) or gini.sizes["scaling"] < 2:
        raise TraceError("This shows attn and mlp under both scalings: keep them all in the selection.")
    names, rows = marks.short_names(gini.model.values, 32), np.arange(gini.sizes["model"])
    title = f"Concentration of the AIE over layers, at the last subject token{marks.measured_as(measure_of(gini))}"
    titles = {"minmax": "Scaled to [0, 1], as in the paper's code", "positive": "Negative values clipped"}
    with canvas(ax, title, (PAGE, 0.9 + marks.row_height(names, 0.32) * len(rows)), 2) as sheet:
        for axes, scaling in zip(sheet.panels, titles, strict=True):
            for offset, module in ((-0.2, "attn"), (0.2, "mlp")):
                shown = gini.sel(module=module, scaling=scaling)
                bars = axes.barh(rows + offset, shown.gini, 0.38, color=COLOURS[module], label=NAMES[module])
                axes.bar_label(bars, [f"peak {layer:.0f}" for layer in shown.peak_layer.values], padding=3)
            axes.set(title=titles[scaling], xlabel="Gini coefficient", xlim=(0, 1.15))
            marks.label_rows(axes, names, shown=scaling == "minmax")
        sheet.legend()
    return sheet.figure


def edit_score_bars(scores: Results, *, ax: Ax = None) -> Figure:
    """Bars of S, ES, PS, NS and exact match for every model, with their 95% intervals.

    Args:
        scores: What `analysis.edit_scores` returns, or an evaluation or a store to take it from.
        ax: Five Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> unedited = tr.evaluate(model, tr.read_edits("builtin")[:2], generate=False)
        >>> tr.report.edit_score_bars(unedited).savefig("edits.pdf")
    """
    scores = inputs.EDIT_SCORES.of_all(scores)
    names, rows = marks.short_names(scores.model.values, 32), np.arange(scores.sizes["model"])
    colours = [COLOURS["mlp" if " + " in model else "none"] for model in scores.model.values]
    height = 0.7 + marks.row_height(names, 0.22) * len(rows)
    with canvas(ax, "Scores of edits (%), with 95% intervals", (PAGE, height), 5) as sheet:
        for axes, name in zip(sheet.panels, ("S", "ES", "PS", "NS", "exact"), strict=True):
            axes.barh(rows, scores[name], 0.6, color=colours)
            axes.hlines(rows, scores[f"{name}_low"], scores[f"{name}_high"], color="black", linewidth=1)
            axes.set(title=SCORE_NAMES[name].replace(", ", "\n"), xlim=(0, 101))
            marks.label_rows(axes, names, shown=name == "S")
    return sheet.figure


def drop_rate_table(rates: Results, *, ax: Ax = None) -> Figure:
    """Every model's drop rates, drawn as a table.

    Args:
        rates: What `analysis.drop_rate` returns, or a store to take it from.
        ax: An Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.drop_rate_table(store).savefig("drop-rate.pdf")
    """
    rates = inputs.DROP_RATE.of_all(rates)
    rows, names = drop_rate_rows(rates), marks.short_names(rates.model.values, 38)
    for index, row in enumerate(rows[1:]):
        row[0] = names[index // rates.sizes["module"]]
    title = f"Drop rate, with 95% intervals{marks.measured_as(measure_of(rates))}"
    with canvas(ax, title, (PAGE, 0.2 + (marks.row_height(names, 0.2) - 0.02) * len(rows))) as sheet:
        (axes,) = sheet.panels
        axes.set_axis_off()
        table = axes.table(rows, cellLoc="left", colWidths=[0.33, 0.1, 0.11, 0.22, 0.24], loc="center", edges="open")
        table.auto_set_font_size(False)
        for (at, _), cell in table.get_celld().items():
            cell.set(height=1 / len(rows), linewidth=0.5)
            cell.PAD = 0.02
            cell.visible_edges = "B" if at % 2 == 0 else ""
            cell.set_text_props(
                parse_math=False, fontweight="bold" if at == 0 else "normal", fontsize=axes.xaxis.label.get_fontsize()
            )
    return sheet.figure
