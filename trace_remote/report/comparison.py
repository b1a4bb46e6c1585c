"""Figures of several models side by side, on shared scales and by relative depth."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trace_remote.analysis.inputs import CORRUPTED, MEASURED, Results, dataset_of
from trace_remote.analysis.intervals import each_model
from trace_remote.analysis.measure import measure_of
from trace_remote.errors import TraceError
from trace_remote.layer_names import window_named
from trace_remote.report import inputs, marks
from trace_remote.report.canvas import COLUMN, PAGE, Ax, Canvas, canvas
from trace_remote.report.heat_maps import colour_bar, heat_map, mark_doubts, role_counts
from trace_remote.report.marks import COLOURS, ROLE_NAMES, counted
from trace_remote.report.tables import NAMES

EXPERIMENT_STYLES = {"restoration": ("#000000", "o"), "severing": ("#009e73", "s"), "knockout": ("#cc79a7", "^")}
_CORRUPTION_COLOURS = ("#000000", "#009e73", "#cc79a7", "#e69f00")
_LINES = {"none": ":", "attn": "--", "mlp": "-"}
_ENDS = ([0, 0.5, 1], ["0", "0.5", "1"])


def _share_axis(axes: Axes, rows: list[str], shares: xr.Dataset, *, has_counts: bool = False) -> None:
    experiments = shares.experiment.values
    for offset, experiment in zip(np.linspace(-0.45, 0.45, len(experiments) + 2)[1:-1], experiments, strict=True):
        shown, (colour, marker) = shares.sel(experiment=experiment), EXPERIMENT_STYLES[experiment]
        heights = np.arange(len(rows)) + offset
        has_share = shown.attn_share.notnull().values
        axes.hlines(heights[has_share], shown.low[has_share], shown.high[has_share], color=colour, linewidth=0.9)
        marks.note_missing(axes, 40, heights[~has_share], color=colour)
        for height, count in zip(heights, shown.n_facts.values, strict=True) if has_counts else ():
            axes.annotate(f"n={count:.0f}", (104, height), va="center", color=colour, annotation_clip=False)
        axes.plot(shown.attn_share, heights, marker, color=colour, markersize=3, label=experiment.capitalize())
    for start, module in ((-3, "mlp"), (50, "attn")):
        axes.axvspan(start, start + 53, color=COLOURS[module], alpha=0.07, linewidth=0)
    axes.set(xlim=(-3, 103), xticks=[0, 50, 100])
    marks.label_rows(axes, rows)


def share_intervals(shares: Results | xr.DataArray, *, ax: Ax = None) -> Figure:
    """Attention's share of early recall in every model and experiment, with its 95% interval.

    Args:
        shares: What `analysis.recall_shares` returns, or early effects or a store to take it from.
        ax: An Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.share_intervals(store["severing"]).savefig("shares.pdf")
    """
    shares = inputs.SHARES.of_all(shares)
    names = marks.short_names(shares.model.values, 22)
    title = "Attention's share of early recall at the last subject token, from layer 1 to the model's middle, "
    title += "with 95% intervals over n facts"
    title += "".join(f". {sentence}" for sentence in shares.attrs.get("measures", ()))
    with canvas(ax, title, (COLUMN, 0.85 + marks.row_height(names, 0.42) * len(names))) as sheet:
        _share_axis(sheet.panels[0], names, shares, has_counts=True)
        sheet.panels[0].set_xlabel("Attention's share (%)\n← all MLPs      all attention →")
        sheet.legend()
    return sheet.figure


@contextmanager
def model_panels(
    ax: Ax, title: str, models: list[str], labels: tuple[str, str], notes: Sequence[str] = (), left: float = 0.7
) -> Iterator[Canvas]:
    """A panel for each model, under its name and its note."""
    count = len(models)
    columns, width = min(count, 3 if count <= 9 else 4), PAGE if count > 1 else COLUMN
    names = marks.short_names(models, int(15 * (width - left) / columns))
    names = [f"{name}\n{note}" for name, note in zip(names, notes, strict=True)] if notes else names
    top, rows = marks.row_height(names, 0) + 0.06, -(-count // columns)
    height = rows * (top + min(1.75, 7.9 / min(rows, 5) - top)) + 0.52
    with canvas(ax, title, (width, height), count, columns=columns, margins=(left, top, 0.67, top + 0.15)) as sheet:
        yield sheet
        for index, (axes, name) in enumerate(zip(sheet.panels, names, strict=True)):
            is_left, is_low = index % columns == 0 or not sheet.is_new, index >= count - columns or not sheet.is_new
            axes.set_title(name, parse_math=False)
            axes.set(xlabel=labels[0] * is_low, ylabel=labels[1] * is_left)
            axes.tick_params(labelleft=is_left)
        sheet.legend()


def robustness_panel(shares: Results | xr.DataArray, *, ax: Ax = None) -> Figure:
    """Attention's share of early recall in every model, under each choice of method.

    Args:
        shares: `analysis.recall_shares` of `analysis.varied_effects`, or a store with runs of `tr.variations`.
        ax: One Axes for each model to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> varied = tr.run(model, tr.variations(facts, tr.Noise(samples=1))[0], facts[:2])
        >>> tr.report.robustness_panel(varied).savefig("robustness.pdf")
    """
    shares = inputs.VARIED_SHARES.of_all(shares)
    title, models = (
        "Attention's share of recall from layer 1 to the model's middle, under other choices",
        list(shares.model.values),
    )
    with model_panels(ax, title, models, ("Attention's share (%)", ""), left=1.05) as sheet:
        for axes, model in zip(sheet.panels, models, strict=True):
            _share_axis(axes, list(shares.choice.values), shares.sel(model=model))
    return sheet.figure


def total_effects(corruptions: Results, *, ax: Ax = None) -> Figure:
    """Each fact's corrupted score against its clean one, which shows the facts that corruption barely touches.

    Args:
        corruptions: A restoration, a severing or a store. To compare corruptions, give several with one score under
            names of your choice, as in `{"Noise": noisy, "Swap": swapped}`.
        ax: One Axes for each model to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.total_effects(store).savefig("totals.pdf")
    """
    is_named = isinstance(corruptions, Mapping) and not isinstance(corruptions, xr.Dataset)
    named = corruptions if is_named and corruptions and not corruptions.keys() & MEASURED else {"": corruptions}
    points: dict[str, dict[str, list[np.ndarray]]] = {}
    quantities = set()
    for name, given in named.items():
        dataset = inputs.with_models(dataset_of(given, "restoration", "severing", variables=CORRUPTED))
        measure = measure_of(dataset)
        quantities.add(measure.quantity + " (nats)" * (measure.unit == "nats"))
        for results in each_model(dataset):
            scores = [measure.read(results, run).values for run in ("clean", "corrupted")]
            points.setdefault(results.model.item(), {})[str(name) or measure.corrupter.capitalize()] = scores
    if len(quantities) > 1:
        raise TraceError(f"These results have different scores ({', '.join(sorted(quantities))}): draw each alone.")
    series = list(dict.fromkeys(name for by_name in points.values() for name in by_name))
    values = np.nan_to_num(np.hstack([0, *(np.ravel(xy) for by_name in points.values() for xy in by_name.values())]))
    ends = (0, 1) if measure.score == "probability" else (values.min(), values.max())
    title = "Each fact's total effect: near the diagonal, corruption did not bite"
    with model_panels(ax, title, list(points), (f"Clean {quantities.pop()}", "Corrupted")) as sheet:
        for axes, by_name in zip(sheet.panels, points.values(), strict=True):
            axes.plot(ends, ends, color=COLOURS["none"], linewidth=0.8)
            for name, marker, colour in zip(series, itertools.cycle("os^Dv"), itertools.cycle(_CORRUPTION_COLOURS)):
                axes.plot(*by_name.get(name, ([], [])), marker, color=colour, markersize=2, alpha=0.6, label=name)
    return sheet.figure


def restoration_grid(aie: Results, *, ax: Ax = None) -> Figure:
    """Heat maps of every model's AIE: token roles by layers, with one scale for each module.

    Every map is as wide as the others, so equal relative depths line up. The marks are those of `restoration_maps`.

    Args:
        aie: What `analysis.aie` returns, or a restoration or a store to take it from.
        ax: A row of Axes for each model, with a column for each module, to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.restoration_grid(store).savefig("aie.pdf")
    """
    aie = inputs.AIE.of_all(aie).dropna("role", how="all", subset=["aie"])
    measure, roles = measure_of(aie), [ROLE_NAMES[role] for role in aie.role.values]
    count, modules = aie.sizes["model"], aie.sizes["module"]
    height = max(2, len(roles)) * (0.13 if count <= 5 else 0.1)
    abreast = min(3, -(-count // int(7.9 / (height + 0.4))))  # as many models in a row as it takes to fit a page
    names = marks.short_names(aie.model.values, 999)
    is_narrow = abreast > 1 or max(map(len, names)) > 40  # for a title of one line
    columns, rows, gap = abreast * modules, -(-count // abreast), 0.48 if is_narrow else 0.36
    title = f"Average indirect effect of {measure.patching} a state{marks.corrupted_by(measure)}. {measure.axis_label}"
    size, margins = (PAGE, 0.78 + rows * (height + gap)), (1.35, gap + 0.24, 0.54, gap)
    with canvas(ax, title, size, count * modules, columns=columns, margins=margins) as sheet:
        columns = columns if sheet.is_new else modules
        for index, axes in enumerate(sheet.panels):
            model, module = divmod(index, modules)
            values, own = measure.scale * aie.aie.isel(module=module), aie.isel(model=model)
            shown = measure.scale * own.isel(module=module).dropna("layer", how="all", subset=["first_layer"])
            image = heat_map(axes, shown.aie, values)
            mark_doubts(image, shown, "aie")
            marks.label_rows(axes, roles, shown=index % columns == 0)
            is_low = index >= len(sheet.panels) - columns
            marks.label_layers(axes, "Layer L" * is_low)
            if sheet.is_new:
                _leave_room_for_counts(axes, module, modules)
            if module == 0:
                axes.set_title(_windows_title(names[model], own, is_narrow), loc="left", y=1, parse_math=False)
            if module == modules - 1:
                _count_roles(axes, own.n_facts)
            if index < columns and sheet.is_new:
                above = axes.inset_axes((0, 1 + (gap + 0.01) / height, 1, 0.05 / height))
                colour_bar(image, values, cax=above, orientation="horizontal").set_title(NAMES[values.module.item()])
            elif is_low and not sheet.is_new:
                bar = colour_bar(image, values, ax=sheet.panels[module::modules], location="bottom")
                bar.set_xlabel(f"{NAMES[values.module.item()]}\n{measure.axis_label}")
        sheet.legend(is_filled=True)
    return sheet.figure


def _windows_title(name: str, aie: xr.Dataset, is_narrow: bool) -> str:
    window = window_named(int(aie.window.max()))
    if (aie.module == "hidden").all():
        return name
    return f"{name}\nAttn, MLP: {window}" if is_narrow else f"{name}. A cell of attention or MLP covers {window}"


def _leave_room_for_counts(axes: Axes, module: int, modules: int) -> None:
    """Move a model's panels to the left, each by its share."""
    box, share = axes.get_position(), 0.42 / PAGE / modules
    axes.set_position((box.x0 - module * share, box.y0, box.width - share, box.height))


def _count_roles(axes: Axes, counts: xr.DataArray) -> None:
    for row, facts in enumerate(role_counts(axes, counts)):
        place = {"xycoords": axes.get_yaxis_transform(), "xytext": (2, 0), "textcoords": "offset points"}
        axes.annotate(f"n={facts}", (1, row), va="center", **place)  # type: ignore[arg-type]


def depth_curves(sheet: Canvas, result: xr.Dataset, variable: str, dim: str, label: str) -> None:
    """In each model's panel, a curve for each label of `dim`."""
    values = result[[variable, "low", "high"]].to_dataarray()
    low, high = min(0, float(values.min())), float(values.max())
    for axes, model in zip(sheet.panels, result.model.values, strict=True):
        curves = result.sel(model=model).dropna("layer", how="all", subset=[variable])
        depth = (curves.layer.values + 0.5) / max(1, curves.sizes["layer"])
        if not curves.sizes["layer"]:
            axes.text(0.5, 0.5, "Not measured", transform=axes.transAxes, ha="center")
        elif "first_layer" in curves.coords:
            marks.shade_first_block(axes, curves, 1 / curves.sizes["layer"], 0.5)
        for name in curves[dim].values:
            line = {"linestyle": _LINES[name], "label": f"{NAMES.get(name, 'Nothing')} {label}"}
            marks.band(axes, depth, curves.sel({dim: name}), variable, COLOURS[name], **line)
        axes.set(xlim=(0, 1), xticks=_ENDS[0], xticklabels=_ENDS[1], ylim=(low, high + 0.05 * (high - low) or 1))


def severing_grid(severed: Results, *, ax: Ax = None) -> Figure:
    """Curves of every model's AIE by relative depth, with nothing, attention or the MLP severed.

    Args:
        severed: What `analysis.severed_aie` returns, or a severing or a store to take it from.
        ax: One Axes for each model to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.severing_grid(store).savefig("severing.pdf")
    """
    severed = inputs.SEVERED.of_all(severed)
    measure = measure_of(severed)
    title = f"{measure.patching.capitalize()} the last subject token with a module severed{marks.corrupted_by(measure)}"
    labels = (f"One {measure.patched} layer (relative)", measure.axis_label.replace(" (", "\n("))
    depths = severed.aie.notnull().any("severed").sum("layer").values
    notes = [
        f"{counted(count)}, {depth} layers" if count else "No facts"
        for count, depth in zip(severed.n_facts.values, depths, strict=True)
    ]
    with model_panels(ax, title, list(severed.model.values), labels, notes) as sheet:
        depth_curves(sheet, measure.scale * severed, "aie", "severed", "severed")
    return sheet.figure


def objects_rate_grid(rates: Results, *, ax: Ax = None) -> Figure:
    """Curves of every model's objects rate, by the relative depth of the first blocked layer.

    Args:
        rates: What `analysis.objects_rate` returns, or a knockout or a store to take it from.
        ax: One Axes for each model to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> tr.report.objects_rate_grid(store).savefig("knockout.pdf")
    """
    rates = inputs.OBJECTS_RATE.of_all(rates)
    labels = ("Layer L (relative)", "Objects rate (%)")
    notes = [
        f"{counted(count, 'subject')}\nBlocked: {window_named(int(span), is_centred=False)}"
        for count, span in zip(rates.n_subjects.values, rates.window.values, strict=True)
    ]
    with model_panels(ax, "Objects rate under knockout", list(rates.model.values), labels, notes) as sheet:
        for axes, clean in zip(sheet.panels, rates.objects_rate_clean.values, strict=True):
            axes.axhline(clean, color=COLOURS["none"], linestyle=":", label="Nothing blocked")
        depth_curves(sheet, rates, "objects_rate", "module", "blocked")
    return sheet.figure
