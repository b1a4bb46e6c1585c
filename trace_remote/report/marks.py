"""The colours, names and marks that figures share."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from trace_remote.analysis.measure import Measure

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


def short_names(models: Iterable[str], width: int) -> list[str]:
    """Without their organisations, if they still differ, and in lines of `width` characters."""
    names = list(models)
    short = [base.rpartition("/")[2] + plus + edits for base, plus, edits in (name.partition(" + ") for name in names)]
    return [textwrap.fill(name, width) for name in (short if len(set(short)) == len(short) else names)]


def row_height(names: Sequence[str], least: float) -> float:
    """In inches, to hold any of these labels."""
    return max(least, 0.03 + 0.115 * max(name.count("\n") + 1 for name in names))


def corrupted_by(measure: Measure) -> str:
    """For a title. Noise goes without saying."""
    return "" if measure.corruption == "noise" else ", subjects swapped"


def measured_as(measure: Measure) -> str:
    """For the title of a figure whose axes don't show the measure."""
    return f" ({measure})" if measure.unusual() else ""


def label_layers(axes: Axes, xlabel: str, ylabel: str = "") -> None:
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))


def label_rows(axes: Axes, labels: Sequence[str], shown: bool = True) -> None:
    """From the top down."""
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_yticks(range(len(labels) * shown), labels if shown else [], parse_math=False)


def band(axes: Axes, x: Any, curve: xr.Dataset, variable: str, colour: str, **line: Any) -> None:
    """A curve with its interval."""
    axes.plot(x, curve[variable], color=colour, markersize=2.5, **line)
    axes.fill_between(x, curve.low, curve.high, color=colour, alpha=0.15, linewidth=0)


def heat_map(axes: Axes, values: xr.DataArray, scale: xr.DataArray | None = None, **options: Any) -> AxesImage:
    """Layers run across. Purple is positive and orange negative, up to the largest value in `scale`."""
    limit = float(abs(values if scale is None else scale).fillna(0).max()) or 1
    cells = values.transpose(..., "layer").values
    axes.spines[:].set_visible(True)
    return axes.imshow(cells, cmap="PuOr", vmin=-limit, vmax=limit, aspect="auto", interpolation="none", **options)


def colour_bar(image: AxesImage, values: xr.DataArray, **place: Any) -> Axes:
    """Cut off below the least of the `values`."""
    bar = image.axes.figure.colorbar(image, ticks=MaxNLocator(4, steps=[1, 2, 5, 10]), **place)
    limits = np.fmin(0, float(values.min())), image.get_clim()[1]
    bar.ax.set(**{"xlim" if bar.orientation == "horizontal" else "ylim": limits})
    return bar.ax
