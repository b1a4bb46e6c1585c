"""The curves of a run of edits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import xarray as xr
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.brackets import with_interval
from trace_remote.analysis.inputs import holds, require_dims
from trace_remote.analysis.sequence import sequence_scores
from trace_remote.report import marks
from trace_remote.report.canvas import PAGE, Ax, canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {
    "retention": "Retention: ES (%)",
    "retention_exact": "Retention: exact (%)",
    "NS": "NS (%)",
    "perplexity": "Perplexity, relative",
    "GE": "GE, fluency",
}


def _scores(given: Any) -> xr.Dataset:
    scores = given if holds(given, *TITLES) else sequence_scores(given)
    require_dims(scores, "model", "edits")
    return scores


def sequence_curves(scores: Any, *, ax: Ax = None) -> Figure:
    """Retention, NS, perplexity and fluency against the number of edits, with their 95% intervals.

    Args:
        scores: What `analysis.sequence_scores` returns, or the edits to take it from.
        ax: Five Axes to draw on, in the place of a new figure.

    Returns:
        The matplotlib figure.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome", old="Paris")
        >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False, batch=1)
        >>> tr.report.sequence_curves(edit).savefig("curves.pdf")
    """
    scores = _scores(scores)
    title = "The first requests and ordinary text as edits pile up, with 95% intervals"
    with canvas(ax, title, (PAGE, 1.9), len(TITLES), columns=len(TITLES)) as sheet:
        for axes, (measure, heading) in zip(sheet.panels, TITLES.items(), strict=True):
            for index, label in enumerate(marks.short_names(scores.model.values, 60)):
                curve = scores.isel(model=index).rename({f"{measure}_low": "low", f"{measure}_high": "high"})
                curve = curve.dropna("edits", subset=[measure])
                marks.band(axes, curve.edits, curve, measure, f"C{index}", marker="o", label=label.replace("$", r"\$"))
            if scores[measure].isnull().all():
                axes.annotate("n/a", (0.5, 0.5), xycoords="axes fraction", ha="center")
            axes.set(title=heading, xlabel="Edits", xlim=(0, 1.03 * max(1, int(scores.edits.max()))))
            axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            if heading.endswith("(%)"):
                axes.set_ylim(0, 102)
        sheet.legend()
    return sheet.figure


def sequence_rows(scores: Any) -> list[list[str]]:
    """The same curves as a table, with their 95% intervals in brackets.

    Args:
        scores: What `analysis.sequence_scores` returns, or the edits to take it from.

    Returns:
        Rows of text: a header, and then a row for each model and number of edits. Perplexity is in percent here.

    Examples:
        >>> request = tr.EditRequest("{} is located in the city of", "The Louvre", "Rome", old="Paris")
        >>> edit = tr.edit(model, request, method="ft", layer=4, strength=2, check=False, batch=1)
        >>> [row[1] for row in tr.report.sequence_rows(edit)]
        ['Edits', '0', '1']
    """
    scores = _scores(scores)
    rows = [["Model", "Edits", *(TITLES | {"perplexity": "Perplexity (% of unedited)"}).values()]]
    for (model, edits), point in scores.to_dataframe(["model", "edits"]).dropna(subset="perplexity").iterrows():
        cells = [
            with_interval(*(point[name + end] * (100 if name == "perplexity" else 1) for end in ("", "_low", "_high")))
            for name in TITLES
        ]
        rows.append([str(model), f"{edits:,}", *cells])
    return rows
