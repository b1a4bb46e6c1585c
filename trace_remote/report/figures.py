"""The paper's figures. Each takes what `analysis` returns, or the results to analyse, and gives a Figure."""

from __future__ import annotations

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_remote.analysis.blocks import with_own_modules
from trace_remote.analysis.coverage import coverage
from trace_remote.analysis.inputs import Results, dataset_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.measure import Measure, measure_of
from trace_remote.errors import TraceError
from trace_remote.layer_names import layers_named, window_named
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import COLUMN, PAGE, TALLEST, Ax, Canvas, canvas
from trace_remote.report.explorer import readable
from trace_remote.report.heat_maps import colour_bar, heat_map, mark_doubts, role_counts
from trace_remote.report.marks import COLOURS, ROLE_NAMES, counted
from trace_remote.report.tables import NAMES, SCORE_NAMES, drop_rate_rows

ROW = 0.15  # of a heat map, in inches
MOST_TOKEN_LABELS = int((TALLEST - 1.9) / ROW)


def _module_maps(sheet: Canvas, effects: xr.DataArray, rows: list[str], measure: Measure) -> None:
    for axes, module in zip(sheet.panels, effects.module.values, strict=True):
        values = measure.scale * effects.sel(module=module)
        bar = colour_bar(heat_map(axes, values), values, ax=axes, location="bottom", aspect=25, pad=0.04)
        bar.set_xlabel(measure.axis_label)
        axes.set_title(NAMES[module])
        marks.label_layers(axes, f"Layer L\n{measure.patched.capitalize()}: {window_named(int(values.window))}")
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
    fact = inputs.one_fact(with_own_modules(facts))
    measure, layers = measure_of(fact), int(fact.n_layers)
    effects = measure.effect(fact).assign_coords(coverage(fact, "window"))
    effects = effects.isel(layer=fact.layer.values < layers).dropna("position", how="all")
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
    with canvas(ax, title, (PAGE, 1.35 + ROW * max(2, len(rows) / every)), effects.sizes["module"]) as sheet:
        _module_maps(sheet, effects, rows, measure)
        sheet.legend(is_filled=True)
    return sheet.figure


def restoration_maps(aie: Results, *, ax: Ax = None) -> Figure:
    """Heat maps of one model's AIE: token roles by layers, for each module.

    A cross marks a cell that rests on one fact, a dot one whose interval includes zero, and a green frame those that
    cover layer 0. Each role has its number of facts, with a dagger if they are fewer than 10.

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
    if not set(aie.module.values) <= {"hidden", "attn", "mlp"}:  # a model may lack another's terms
        aie = aie.dropna("module", how="all", subset=["aie"])
    measure, count = measure_of(aie), aie.sizes["module"]
    title = (
        f"{aie.model.item()}: average indirect effect of {measure.patching} a state{marks.corrupted_by(measure)}, "
        f"{counted(aie.n_facts.max())}"
    )
    size = (PAGE if count > 1 else COLUMN, (1.35 if count > 1 else 1.5) + ROW * max(2, aie.sizes["role"]))
    with canvas(ax, title, size, count) as sheet:
        roles = zip(aie.role.values, role_counts(sheet.panels[-1], aie.n_facts), strict=True)
        _module_maps(sheet, aie.aie, [f"{ROLE_NAMES[role]} (n={facts})" for role, facts in roles], measure)
        for axes, module in zip(sheet.panels, aie.module.values, strict=True):
            mark_doubts(axes.images[-1], measure.scale * aie.sel(module=module), "aie")
        sheet.legend(is_filled=True)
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
        f"{marks.corrupted_by(measure)}, {counted(severed.n_facts)}"
    )
    with canvas(ax, title, (COLUMN if severed.sizes["layer"] <= 16 else PAGE, 2.2)) as sheet:
        (axes,) = sheet.panels
        for offset, name in enumerate(severed.severed.values, -1):
            bars, x = measure.scale * severed.sel(severed=name), severed.layer + 0.28 * offset
            axes.bar(x, bars.aie, 0.28, color=COLOURS[name], label=f"{NAMES.get(name, 'Nothing')} severed")
            axes.vlines(x, bars.low, bars.high, color="black", linewidth=0.5, alpha=0.6)
        axes.axhline(0, color="black", linewidth=0.6)
        axes.margins(x=0.01)
        marks.label_layers(axes, f"The one layer whose hidden state is {measure.patched}", measure.axis_label)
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
    title = f"{rates.model.item()}: objects rate under knockout, {counted(rates.n_subjects, 'subject')}"
    blocked = f"Layer L. Blocked: {window_named(int(rates.window), is_centred=False)}"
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
            marks.shade_first_block(axes, rates)
            marks.label_layers(axes, blocked, f"{label} (%)")
        sheet.legend()
    return sheet.figure


def gini_bars(gini: Results, *, ax: Ax = None) -> Figure:
    """Bars of every model's Gini coefficients, each labelled with the layers that its peak covers.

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
    if "n_facts" in gini:  # a profile of the user's own has none
        names = [f"{name}\n{counted(count)}" for name, count in zip(names, gini.n_facts.fillna(0).values, strict=True)]
    title = f"Concentration of the AIE over layers, at the last subject token{marks.measured_as(measure_of(gini))}"
    titles = {"minmax": "Scaled to [0, 1], as in the paper's code", "positive": "Negative values clipped"}
    with canvas(ax, title, (PAGE, 0.9 + marks.row_height(names, 0.32) * len(rows)), 2) as sheet:
        for axes, scaling in zip(sheet.panels, titles, strict=True):
            for offset, module in ((-0.2, "attn"), (0.2, "mlp")):
                shown = gini.sel(module=module, scaling=scaling)
                axes.barh(rows + offset, shown.gini, 0.38, color=COLOURS[module], label=NAMES[module])
                for row, cell in zip(rows + offset, (shown.isel(model=row) for row in rows), strict=True):
                    _label_peak(axes, row, cell)
            axes.set(title=titles[scaling], xlabel="Gini coefficient", xlim=(0, 1.6), xticks=[0, 0.25, 0.5, 0.75, 1])
            axes.spines["bottom"].set_bounds(0, 1)
            marks.label_rows(axes, names, shown=scaling == "minmax")
        sheet.legend()
    return sheet.figure


def _label_peak(axes: Axes, row: float, cell: xr.Dataset) -> None:
    if cell.gini.isnull():
        marks.note_missing(axes, 0, [row])
        return
    style = {"color": marks.FIRST_BLOCK, "fontweight": "bold"} if cell.first_layer == 0 else {}
    text = f"peak: {layers_named(cell.first_layer, cell.last_layer)}"
    axes.annotate(text, (float(cell.gini), row), xytext=(3, 0), textcoords="offset points", va="center").set(**style)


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
            marks.note_missing(axes, 0, rows[scores[name].isnull().values])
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
    rows, names = drop_rate_rows(rates), marks.short_names(rates.model.values, 30)
    for index, row in enumerate(rows[1:]):
        row[0] = names[index // rates.sizes["module"]]
    columns = zip(*rows, strict=True)
    title = f"Drop rate, with 95% intervals{marks.measured_as(measure_of(rates))}"
    with canvas(ax, title, (PAGE, 0.2 + (marks.row_height(names, 0.2) - 0.02) * len(rows))) as sheet:
        (axes,) = sheet.panels
        axes.set_axis_off()
        widths = np.array([max(len(line) for cell in cells for line in cell.split("\n")) + 3 for cells in columns])
        table = axes.table(rows, cellLoc="left", colWidths=list(widths / widths.sum()), loc="center", edges="open")
        table.auto_set_font_size(False)
        for (at, _), cell in table.get_celld().items():
            cell.set(height=1 / len(rows), linewidth=0.5)
            cell.PAD = 0.02
            cell.visible_edges = "B" if at % 2 == 0 else ""
            cell.set_text_props(
                parse_math=False, fontweight="bold" if at == 0 else "normal", fontsize=axes.xaxis.label.get_fontsize()
            )
    return sheet.figure
